"""Local ordinary kriging, with a variogram selected and scaled by leave-one-out cross-validation.

The variogram is exponential, spherical or Matern 3/2, with a nugget, over chordal distances. Location means are not
removed, so the kriging variance includes a target location's unknown mean.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import nnls
from scipy.sparse import csr_array

from fieldcast.core.errors import DataError
from fieldcast.core.sampling import sample_stratified
from fieldcast.spatial.matrix import apply_matrix, build_csr_from_rows
from fieldcast.spatial.points import Points

# Each rises from 0 to 1, or 0.95, at its range. All are valid in three dimensions, and so on the sphere with
# chord distances. Matern 3/2 replaces the Gaussian model, whose kriging systems are nearly singular.
VARIOGRAM_SHAPES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "exponential": lambda h: -np.expm1(-3 * h),
    "spherical": lambda h: np.where(h < 1, h * (1.5 - 0.5 * h * h), 1),
    "matern": lambda h: 1 - (1 + 4.75 * h) * np.exp(-4.75 * h),
}
_BIN_COUNT = 12


NEIGHBOR_COUNT = 32
MIN_SOURCES = 3

_MAX_CENTERS = 256
_MAX_VALIDATION_SAMPLES = 4096
_SOLVE_BATCH_SIZE = 512


@dataclass(frozen=True)
class Variogram:
    """Half the mean squared difference between two distinct locations: `nugget + sill * shape(chord / range)`."""

    shape: str
    range: float
    sill: float
    nugget: float

    @classmethod
    def fit(cls, shape: str, chords: np.ndarray, semivariances: np.ndarray, counts: np.ndarray) -> "Variogram":
        """Fit `shape` to an empirical variogram by minimizing the relative squared error (Cressie, 1985)."""
        if not semivariances.any() or not chords.any():
            return cls(shape, 1.0, 0.0, float(np.average(semivariances, weights=counts)))
        weights = np.sqrt(counts / counts.sum()) / semivariances.clip(min=1e-3 * semivariances.max())
        fits = []
        for candidate_range in np.geomspace(chords[chords > 0].min(), 30 * chords.max(), 48):
            design = np.stack([VARIOGRAM_SHAPES[shape](chords / candidate_range), np.ones(len(chords))], axis=1)
            (sill, nugget), residual_norm = nnls(design * weights[:, None], semivariances * weights)
            fits.append((residual_norm, cls(shape, float(candidate_range), float(sill), float(nugget))))
        return min(fits, key=lambda fit: fit[0])[1]

    def __call__(self, chords: np.ndarray) -> np.ndarray:
        return self.nugget + self.sill * VARIOGRAM_SHAPES[self.shape](chords / self.range)

    def __mul__(self, factor: float) -> "Variogram":
        return replace(self, sill=self.sill * factor, nugget=self.nugget * factor)


def compute_empirical_variogram(
    chords: np.ndarray, differences: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the mean chord, the semivariance and the sample count, in bins with equal numbers of pairs.

    `differences` is (step, pair), with NaN for gaps. They are not centered, so the variogram includes differences
    between the locations' long-term means as well as those at a single step.
    """
    counts, squares = np.sum(~np.isnan(differences), axis=0), np.nansum(differences**2, axis=0)
    order = np.argsort(chords, kind="stable")
    order = order[counts[order] > 0]
    bins = np.arange(len(order)) * min(_BIN_COUNT, len(order)) // len(order)
    totals, lengths, sums = (np.bincount(bins, weights[order]) for weights in (counts, counts * chords, squares))
    return lengths / totals, sums / (2 * totals), totals


@dataclass(frozen=True, eq=False)
class Kriging:
    """Kriging weights and variances from source points to target points."""

    weights: csr_array  # (target, source), each row summing to 1
    variance: np.ndarray  # (target,): the kriging variance

    @classmethod
    def from_points(
        cls, sources: Points, targets: Points, variogram: Variogram, neighbor_count: int = NEIGHBOR_COUNT
    ) -> "Kriging":
        """Solve for the weights. A target that coincides with sources takes their mean, with zero variance."""
        neighbors, chords = sources.find_nearest(targets, min(neighbor_count, len(sources)))
        weights, variance = _solve_kriging_systems(
            variogram, sources, neighbors, chords, np.ones(neighbors.shape, bool)
        )
        # Coordinates stored as float32 have rounding errors of a few meters.
        is_coincident = chords <= np.minimum(5e5 * sources.tolerance, 1e-3 * chords[:, -1:])
        is_exact = is_coincident.any(axis=1)
        weights[is_exact] = is_coincident[is_exact] / is_coincident[is_exact].sum(axis=1, keepdims=True)
        variance[is_exact] = 0
        return cls(build_csr_from_rows(neighbors, weights, len(sources)), variance)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Interpolate `values` from (..., source) to (..., target)."""
        return apply_matrix(self.weights, values)


def fit_variogram(sources: Points, fields: np.ndarray, name: str) -> Variogram:
    """Fit a variogram to `fields`, (step, source), with NaN for gaps, over the distances that kriging uses.

    The shape with the best leave-one-out loss is selected, and scaled to match its errors. With few sources those
    errors are optimistic, because the same sources selected the variogram, so it is inflated like a Student's t
    variance.
    """
    centers = sample_stratified(np.flatnonzero(~np.isnan(fields).all(axis=0)), _MAX_CENTERS)
    neighbors, chords = sources.find_neighbors(min(NEIGHBOR_COUNT, len(sources) - 1), centers)
    differences = fields[:, neighbors].astype(float) - fields[:, centers, None]  # (step, center, neighbor)
    if np.isnan(differences).all():
        raise DataError(
            f"No two nearby locations have {name} at the same step, so no variogram can be estimated.\n"
            "Provide a longer record."
        )
    bins = compute_empirical_variogram(chords.ravel(), differences.reshape(len(fields), -1))
    samples = _LeaveOneOutSamples.from_differences(sources, neighbors, chords, differences)
    scored = [samples.calibrate(Variogram.fit(shape, *bins)) for shape in VARIOGRAM_SHAPES]
    return min(scored, key=lambda pair: pair[0])[1] * ((len(sources) + 1) / (len(sources) - 1))


@dataclass(frozen=True, eq=False)
class _LeaveOneOutSamples:
    """Values to krige from their neighbors at the same step. Samples with the same neighbors share a linear system."""

    sources: Points
    neighbors: np.ndarray  # (system, neighbor), as are the next two
    chords: np.ndarray
    is_observed: np.ndarray
    system_indices: np.ndarray  # (sample,)
    differences: np.ndarray  # (sample, neighbor)

    @classmethod
    def from_differences(
        cls, sources: Points, neighbors: np.ndarray, chords: np.ndarray, differences: np.ndarray
    ) -> "_LeaveOneOutSamples":
        is_observed = ~np.isnan(differences)
        steps, centers = sample_stratified(np.argwhere(is_observed.any(axis=2)), _MAX_VALIDATION_SAMPLES).T
        is_observed = is_observed[steps, centers]
        _, first_indices, system_indices = np.unique(
            np.c_[centers, is_observed], axis=0, return_index=True, return_inverse=True
        )
        system_centers = centers[first_indices]
        return cls(
            sources,
            neighbors[system_centers],
            chords[system_centers],
            is_observed[first_indices],
            system_indices,
            np.nan_to_num(differences[steps, centers]),
        )

    def calibrate(self, variogram: Variogram) -> tuple[float, Variogram]:
        """Return the Gaussian log loss, and `variogram` scaled to give standardized errors of unit variance."""
        weights, variance = _solve_kriging_systems(
            variogram, self.sources, self.neighbors, self.chords, self.is_observed
        )
        squares = np.sum(weights[self.system_indices] * self.differences, axis=1) ** 2
        variance = variance[self.system_indices]
        if not squares.any():
            return -np.inf, variogram
        variance = variance.clip(min=1e-3 * variance.mean())
        factor = float(np.mean(squares / variance))
        return float(np.mean(np.log(factor * variance))), variogram * factor


def _solve_kriging_systems(
    variogram: Variogram, sources: Points, neighbors: np.ndarray, chords: np.ndarray, is_observed: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights, (target, neighbor), and each target's variance, using only observed neighbors."""
    count = neighbors.shape[1]
    weights, variance, diagonal = np.empty(neighbors.shape), np.empty(len(neighbors)), np.arange(count)
    for rows in np.array_split(np.arange(len(neighbors)), 1 + len(neighbors) // _SOLVE_BATCH_SIZE):
        vectors, is_used = sources.vectors[neighbors[rows]], is_observed[rows]
        source_semivariance = variogram(np.linalg.norm(vectors[:, :, None] - vectors[:, None], axis=-1))
        target_semivariance = variogram(chords[rows])
        max_semivariance = target_semivariance.max(axis=1, keepdims=True)
        scale = np.where(max_semivariance > 0, max_semivariance, 1)
        # A tiny nugget keeps the system nonsingular where two sources coincide.
        system = np.zeros((len(rows), count + 1, count + 1))
        is_pair_used = is_used[:, None] & is_used[:, :, None]
        system[:, :count, :count] = (source_semivariance / scale[:, None] + 1e-10) * is_pair_used
        system[:, diagonal, diagonal] = ~is_used
        system[:, count, :count] = system[:, :count, count] = is_used
        right_hand_side = np.c_[target_semivariance / scale * is_used, np.ones(len(rows))]
        solution = np.linalg.solve(system, right_hand_side[..., None])[..., 0]
        weights[rows] = solution[:, :count]
        variance[rows] = max_semivariance[:, 0] * np.sum(solution * right_hand_side, axis=1)
    return weights, variance.clip(min=0)
