"""The spatial weight matrices W(1), W(2), ... of a space-time model.

They are built over the observed locations only, and then embedded in the full set of locations.
"""

import re
from collections.abc import Callable, Iterable
from itertools import islice
from math import ceil
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, PlainValidator, model_validator
from scipy.sparse import csr_array

from fieldcast.core.config import Settings
from fieldcast.core.errors import DataError, OptionError, format_list, make_unknown_name_error
from fieldcast.core.geometry import Geometry
from fieldcast.core.text import format_count
from fieldcast.runtime.atomic_write import expand_user_path
from fieldcast.spatial.custom_weights import CustomWeights
from fieldcast.spatial.matrix import SparseMatrix, build_csr_from_rows, embed_matrix, normalize_rows
from fieldcast.spatial.neighbor_orders import (
    MAX_NEIGHBOR_PAIRS,
    build_adjacency,
    compute_lag_correlations,
    compute_min_band,
    find_top_correlated,
    iter_band_orders,
    iter_graph_orders,
    standardize_series,
)
from fieldcast.spatial.points import Points

_MAX_DENSE_LOCATIONS = 64
"""Up to this many locations, every location is a neighbor of all others."""

_MAX_ORDER = 3

# The options of each kind. Kinds with `neighbours` rank the other locations, and split the ranks into orders.
_OPTIONS_BY_KIND = {
    "auto": ("neighbours", "band", "power"),
    "uniform": ("neighbours",),
    "inverse-distance": ("neighbours", "power"),
    "knn": ("neighbours",),
    "distance-band": ("band",),
    "rook": (),
    "queen": (),
    "cross-correlation": ("neighbours",),
}
_KIND_ALIASES = {kind.replace("-", ""): kind for kind in _OPTIONS_BY_KIND} | {
    "idw": "inverse-distance",
    "band": "distance-band",
    "correlation": "cross-correlation",
    **{f"{k}nearest{suffix}": "knn" for k in ("k", "") for suffix in ("", "neighbours", "neighbors")},
}


def _parse_weights(value: Any) -> str | CustomWeights:
    if isinstance(value, CustomWeights):
        return value
    if not isinstance(value, str):
        return "auto" if value is None else CustomWeights.from_value(value)
    if kind := _KIND_ALIASES.get(re.sub(r"[-_\s]", "", value.lower())):
        return kind
    if expand_user_path(value).is_file():
        return CustomWeights.from_value(value)
    if re.search(r"[./\\]", value):
        return CustomWeights.from_value(value.split(","))
    raise make_unknown_name_error("kind of weights", value, _OPTIONS_BY_KIND)


class WeightSettings(Settings):
    """Options for building spatial weight matrices."""

    weights: Annotated[str | CustomWeights, PlainValidator(_parse_weights)] = Field(
        "auto",
        description="uniform, inverse-distance, knn, distance-band, rook, queen, cross-correlation, or your own matrix "
        "or its CSV file. auto is rook on grids and inverse-distance on stations.",
    )
    neighbours: int | None = Field(
        None,
        ge=1,
        description=f"Neighbours in each order. By default 4 for knn; else all, or 8 among over "
        f"{_MAX_DENSE_LOCATIONS} locations.",
    )
    band: float | None = Field(
        None,
        gt=0,
        description="The width of distance-band weights, in km or the units of x and y. By default the least that "
        "gives every location a neighbour.",
    )
    power: float = Field(1.0, gt=0, le=16, description="The power of the distance in inverse-distance weights.")

    @model_validator(mode="after")
    def _reject_unused_options(self) -> Self:
        supported_options = _OPTIONS_BY_KIND[self.weights] if isinstance(self.weights, str) else ()
        if self.weights == "auto" and self.band:
            supported_options = _OPTIONS_BY_KIND["distance-band"]
        for name in _OPTIONS_BY_KIND["auto"]:
            if (
                name not in supported_options
                and (value := getattr(self, name)) != WeightSettings.model_fields[name].default
            ):
                applicable_kinds = [
                    kind for kind, names in _OPTIONS_BY_KIND.items() if name in names and kind != "auto"
                ]
                raise OptionError(
                    f"{name}={value:g} has no effect on these weights: it is for {format_list(applicable_kinds)}.\n"
                    f"Remove `{name}`, or change `weights`."
                )
        return self


def build_spatial_weights(
    settings: WeightSettings, geometry: Geometry, orders: int, series: Callable[[], np.ndarray]
) -> tuple[SparseMatrix, ...]:
    """Build W(1) to W(`orders`). `series` returns (step, location), and is called only for cross-correlation."""
    if not orders:
        return ()
    if _is_ranked(settings, geometry):
        matrices = _build_ranked_orders(settings, geometry, orders, series)
    else:
        matrices = list(islice(_iter_unranked_orders(settings, geometry), orders))
    observed = np.flatnonzero(geometry.mask)
    if len(matrices) < orders:
        raise OptionError(
            f"There is no spatial order {orders}: with {describe_weights(settings, geometry)}, none of the "
            f"{len(observed)} observed locations has a neighbour of order {len(matrices) + 1}.\n"
            f"Lower `spatial_order` to {len(matrices)}, or change `weights`, `neighbours` or `band`."
        )
    return tuple(SparseMatrix.from_array(embed_matrix(matrix, observed, geometry.size)) for matrix in matrices)


def get_max_spatial_order(settings: WeightSettings, geometry: Geometry) -> int:
    """Return the highest spatial order for order selection. Up to it, adding orders never changes lower ones."""
    if not _is_ranked(settings, geometry):
        return sum(1 for _ in islice(_iter_unranked_orders(settings, geometry), _MAX_ORDER))
    other_count = int(geometry.mask.sum()) - 1
    return min(ceil(other_count / _get_neighbors_per_order(settings, geometry)), _MAX_ORDER) if other_count > 0 else 0


def describe_weights(settings: WeightSettings, geometry: Geometry) -> str:
    kind = _resolve_kind(settings, geometry)
    if kind == "distance-band" and settings.band:
        return f"distance-band weights of {settings.band:g}{' km' if geometry.is_geographic else ''}"
    if _is_ranked(settings, geometry):
        neighbors_per_order = _get_neighbors_per_order(settings, geometry)
        if neighbors_per_order < geometry.mask.sum() - 1:
            return f"{kind} weights on {format_count(neighbors_per_order, 'neighbour')}"
    return f"{kind} weights"


def _resolve_kind(settings: WeightSettings, geometry: Geometry) -> str:
    """Return the kind of weights, with "auto" resolved from the other settings and from `geometry`."""
    if not isinstance(settings.weights, str):
        return "given"
    if settings.weights != "auto":
        return settings.weights
    if settings.band:
        return "distance-band"
    if geometry.is_grid and not settings.neighbours and settings.power == 1:
        return "rook"
    if _has_coordinates(geometry) or settings.power != 1:
        return "inverse-distance"
    return "uniform" if geometry.mask.sum() <= _MAX_DENSE_LOCATIONS and not settings.neighbours else "cross-correlation"


def _is_ranked(settings: WeightSettings, geometry: Geometry) -> bool:
    """Return whether the weights assign neighbors to orders by rank."""
    return "neighbours" in _OPTIONS_BY_KIND.get(_resolve_kind(settings, geometry), ())


def _has_coordinates(geometry: Geometry) -> bool:
    return bool(geometry.has_coordinates[geometry.mask].all())


def _get_observed_points(geometry: Geometry, kind: str) -> Points:
    if not _has_coordinates(geometry):
        missing_labels = geometry.get_labels(np.flatnonzero(geometry.mask & ~geometry.has_coordinates))
        raise DataError(
            f"These {kind} weights need coordinates, and there are none for {format_list(missing_labels, 10)}.\n"
            "Give them in a table as `stations`, or use cross-correlation weights or your own matrix."
        )
    return Points.from_geometry(geometry, geometry.mask)


def _iter_unranked_orders(settings: WeightSettings, geometry: Geometry) -> Iterable[csr_array]:
    """Yield the weights of every existing order, for the kinds that do not rank neighbors."""
    kind = _resolve_kind(settings, geometry)
    if isinstance(settings.weights, CustomWeights):
        custom_matrices = settings.weights.align(geometry)
        yield from custom_matrices if geometry.mask.sum() > 1 else ()
        if len(custom_matrices) == 1:
            yield from islice(iter_graph_orders(custom_matrices[0]), 1, None)
    elif geometry.mask.sum() < 2:
        return
    elif kind == "distance-band":
        points = _get_observed_points(geometry, kind)
        yield from iter_band_orders(points, settings.band or compute_min_band(points))
    elif geometry.is_grid:
        yield from iter_graph_orders(build_adjacency(geometry, include_corners=kind == "queen"))
    else:
        raise OptionError(
            f"{kind} weights need a grid, and this data is at stations.\nUse inverse-distance, knn or distance-band."
        )


def _get_neighbors_per_order(settings: WeightSettings, geometry: Geometry) -> int:
    """Return the number of neighbors in each spatial order, for the kinds that rank neighbors."""
    kind, size = _resolve_kind(settings, geometry), int(geometry.mask.sum())
    if settings.neighbours or kind == "knn":
        return settings.neighbours or 4
    return size - 1 if size <= _MAX_DENSE_LOCATIONS or (kind == "uniform" and not _has_coordinates(geometry)) else 8


def _split_ranks(settings: WeightSettings, geometry: Geometry, orders: int) -> list[np.ndarray]:
    """Return the neighbor ranks in each order. If order 1 would by default take all locations, split them evenly."""
    other_count, neighbors_per_order = int(geometry.mask.sum()) - 1, _get_neighbors_per_order(settings, geometry)
    count = min(orders * neighbors_per_order, other_count)
    if count * (other_count + 1) > MAX_NEIGHBOR_PAIRS:
        raise OptionError(
            f"{count:,} neighbours for each of {other_count + 1:,} locations exceed the limit of "
            f"{MAX_NEIGHBOR_PAIRS:,} in total.\n"
            "Set fewer `neighbours`, or a lower `spatial_order`."
        )
    if count < 1:
        return []
    if neighbors_per_order >= other_count and not settings.neighbours:
        return np.array_split(np.arange(other_count), min(orders, other_count))
    return np.split(np.arange(count), range(neighbors_per_order, count, neighbors_per_order))


def _build_ranked_orders(
    settings: WeightSettings, geometry: Geometry, orders: int, series: Callable[[], np.ndarray]
) -> list[csr_array]:
    """Build up to `orders` matrices, from neighbors ranked by distance or, without coordinates, by correlation."""
    kind = _resolve_kind(settings, geometry)
    size = int(geometry.mask.sum())
    ranks = _split_ranks(settings, geometry, orders)
    count = sum(map(len, ranks))
    if not count:
        return []
    if kind == "uniform" and len(ranks[0]) == size - 1:
        return [normalize_rows(csr_array(1 - np.eye(size)))]
    if kind == "cross-correlation":
        rows = standardize_series(series(), np.flatnonzero(geometry.mask))
        if _has_coordinates(geometry):
            neighbors, _ = _get_observed_points(geometry, kind).find_neighbors(count)
        else:
            neighbors = find_top_correlated(rows, count)
        values = compute_lag_correlations(rows, neighbors)
    else:
        points = _get_observed_points(geometry, kind)
        neighbors, chords = points.find_neighbors(count)
        values = _compute_inverse_distances(
            points.to_distance(chords), settings.power if kind == "inverse-distance" else 0
        )
    return [
        normalize_rows(build_csr_from_rows(neighbors[:, order_ranks], values[:, order_ranks], size))
        for order_ranks in ranks
    ]


def _compute_inverse_distances(distances: np.ndarray, power: float) -> np.ndarray:
    """Compute relative inverse-distance weights. A zero distance counts as half of the smallest positive one."""
    closest = distances.min(axis=1, keepdims=True, where=distances > 0, initial=np.inf)
    return (distances / closest).clip(min=0.5) ** -power
