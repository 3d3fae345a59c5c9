"""Regression trees as plain arrays, independent of the scikit-learn version that fitted them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numba import njit

_BLOCK_SIZE = 256


class _Tree(NamedTuple):
    """The node arrays of one tree, with indices local to it, and the first output that it adds to."""

    leaves: np.ndarray
    features: np.ndarray
    thresholds: np.ndarray
    children: np.ndarray
    values: np.ndarray
    depth: int
    output: int


@dataclass(frozen=True, eq=False)
class TreeEnsemble:
    """A sum of trees whose nodes share one table. A leaf is its own child, so traversal needs no leaf test."""

    features: np.ndarray  # (node,)
    thresholds: np.ndarray  # (node,), above which a case goes to the second child
    children: np.ndarray  # (node, 2)
    values: np.ndarray  # (node, width)
    roots: np.ndarray  # (tree,)
    depths: np.ndarray  # (tree,)
    outputs: np.ndarray  # (tree,), the first of the `width` outputs that it adds to
    intercepts: np.ndarray  # (output,)

    def __post_init__(self) -> None:
        """Validate all indices: the compiled traversal has no bounds checks, and the arrays may come from a file."""
        (nodes, width), (trees,) = self.values.shape, self.roots.shape
        indices = (
            (self.features, (nodes,), 2**31),
            (self.children, (nodes, 2), nodes),
            (self.roots, (trees,), nodes),
            (self.depths, (trees,), nodes),
            (self.outputs, (trees,), len(self.intercepts) - width + 1),
        )
        if self.thresholds.shape != (nodes,) or not all(
            array.dtype == np.uint32 and array.shape == shape and array.max() < limit for array, shape, limit in indices
        ):
            raise ValueError("its trees have indices that are out of range")

    @classmethod
    def from_forest(cls, forest: Any) -> "TreeEnsemble":
        """Convert a fitted `RandomForestRegressor`."""
        trees = []
        for tree in (estimator.tree_ for estimator in forest.estimators_):
            children = np.stack([tree.children_left, tree.children_right], axis=1)
            values = tree.value[:, :, 0] / len(forest.estimators_)
            trees.append(_Tree(children[:, 0] < 0, tree.feature, tree.threshold, children, values, tree.max_depth, 0))
        return cls._from_trees(trees, np.zeros(forest.n_outputs_))

    @classmethod
    def from_boosters(cls, boosters: Sequence[Any]) -> "TreeEnsemble":
        """Convert one fitted `HistGradientBoostingRegressor` per output, using its private tree attributes."""
        trees = []
        for output, booster in enumerate(boosters):
            for nodes in (tree.nodes for (tree,) in booster._predictors):
                splits = nodes["feature_idx"], nodes["num_threshold"], np.stack([nodes["left"], nodes["right"]], axis=1)
                trees.append(
                    _Tree(nodes["is_leaf"] > 0, *splits, nodes["value"][:, None], nodes["depth"].max(), output)
                )
        return cls._from_trees(trees, np.array([booster._baseline_prediction.item() for booster in boosters]))

    @classmethod
    def _from_trees(cls, trees: Sequence[_Tree], intercepts: np.ndarray) -> "TreeEnsemble":
        *columns, depths, outputs = zip(*trees, strict=True)
        leaves, features, thresholds, children, values = map(np.concatenate, columns)
        sizes = [len(tree.leaves) for tree in trees]
        roots = np.cumsum(sizes) - sizes
        children = np.where(leaves[:, None], np.arange(len(leaves))[:, None], children + roots.repeat(sizes)[:, None])
        return cls(
            np.where(leaves, 0, features).astype(np.uint32),
            thresholds,
            children.astype(np.uint32),
            values.astype(np.float32),
            roots.astype(np.uint32),
            np.array(depths, np.uint32),
            np.array(outputs, np.uint32),
            intercepts.astype(np.float32),
        )

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        if self.features.max() >= inputs.shape[1]:
            raise ValueError(f"The trees need more than {inputs.shape[1]} inputs.")
        sums = np.tile(self.intercepts, (len(inputs), 1))
        nodes = self.features, self.thresholds, self.children, self.values
        _traverse_trees(inputs, *nodes, self.roots, self.depths, self.outputs, sums)
        return sums

    @property
    def parameter_count(self) -> int:
        leaves = int(np.sum(self.children[:, 0] == self.children[:, 1]))
        return leaves * self.values.shape[1] + len(self.values) - leaves


@njit(cache=True, nogil=True)
def _traverse_trees(
    inputs: np.ndarray,
    features: np.ndarray,
    thresholds: np.ndarray,
    children: np.ndarray,
    values: np.ndarray,
    roots: np.ndarray,
    depths: np.ndarray,
    outputs: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add the trees' outputs to `sums`. Blocks of cases advance one level at a time, to avoid stalls and branches."""
    current_nodes = np.empty(_BLOCK_SIZE, np.uint32)
    for start in range(0, len(inputs), _BLOCK_SIZE):
        block, totals = inputs[start : start + _BLOCK_SIZE], sums[start : start + _BLOCK_SIZE]
        for tree in range(len(roots)):
            current_nodes[:] = roots[tree]
            for _ in range(depths[tree]):
                for case in range(len(block)):
                    node = current_nodes[case]
                    current_nodes[case] = children[node, np.uint8(block[case, features[node]] > thresholds[node])]
            for case in range(len(block)):
                for column in range(values.shape[1]):
                    totals[case, outputs[tree] + column] += values[current_nodes[case], column]
