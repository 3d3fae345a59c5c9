"""Lagrangian persistence, the baseline of radar nowcasting: motion estimation, warping and extrapolation.

Points and motions have shape (batch, 2, y, x), in cells along y and along x.

Values are compressed by an inverse hyperbolic sine, so that heavy rain does not dominate the motion. Where a window has
no texture, the motion of a wider window or the whole grid is used. Each lead is one bilinear interpolation along the
backward trajectory, which keeps it sharp and within the observed range. Missing values in the last frame are advected
from earlier frames, or take the nearest value. With one frame or a constant field, the forecast is persistence.
"""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numba import njit
from pydantic import Field
from scipy import ndimage
from scipy.ndimage import distance_transform_edt

from fieldcast.core.config import Settings
from fieldcast.core.context import FitContext
from fieldcast.core.record import Record
from fieldcast.core.task import ForecastTask
from fieldcast.forecasters.naive import Persistence

type PeriodicAxes = tuple[bool, ...]


_ITERATIONS = 3
_MIN_SIDE = 12
_MAX_WINDOW = 24  # for a wider window the finest levels add no information, and are skipped
_DAMPING = 0.05  # weight of the wider window's motion, relative to the mean squared gradient

_WORKING_FRAMES = 64  # approximate number of frame copies that motion estimation holds in memory


class OpticalFlowSettings(Settings):
    motion_steps: int = Field(4, ge=2, description="Latest steps used to estimate the motion; at most `history`.")
    motion_window: int | None = Field(
        None, ge=3, le=10_000, description="Cells over which motion is averaged. By default an eighth of the grid."
    )


@dataclass(eq=False)
class OpticalFlowForecaster(Persistence):
    """Advects each target's last field along its recent motion. Falls back to persistence without recent values."""

    stage_label = "opticalflow"

    settings: OpticalFlowSettings = field(default_factory=OpticalFlowSettings)
    steps: int = 0
    window: int = 0

    def fit(self, record: Record, task: ForecastTask, context: FitContext) -> None:
        super().fit(record, task, context)
        self.steps = min(self.settings.motion_steps, task.history)
        self.window = self.settings.motion_window or max(9, round(np.sqrt(record.geometry.size) / 8))

    def predict(self, record: Record, origins: np.ndarray) -> np.ndarray:
        forecast = np.empty((len(origins), self.horizon, record.n_targets, record.geometry.size), np.float32)
        shape, periodic_axes = record.geometry.shape, record.geometry.periodic_axes
        for batch in record.iter_batches(np.arange(len(origins)), _WORKING_FRAMES + self.horizon):
            past = record.read_history(origins[batch], self.steps)[:, :, : record.n_targets]
            frames = past.swapaxes(1, 2).reshape(-1, self.steps, *shape)  # each target is an item of the batch
            motion = estimate_motion(frames, self.window, periodic_axes)
            last_frames = _impute_last_frames(frames, motion, periodic_axes)
            advected = advect_fields(last_frames, motion, self.horizon, periodic_axes)
            forecast[batch] = advected.reshape(len(batch), record.n_targets, self.horizon, -1).swapaxes(1, 2)
            if np.isnan(advected[:, 0]).any():
                persistence = super().predict(record, origins[batch])
                forecast[batch] = np.where(np.isnan(forecast[batch]), persistence, forecast[batch])
        return forecast

    @property
    def notes(self) -> tuple[str, ...]:
        return ("One step of history shows no motion, so the forecast is persistence.",) if self.steps < 2 else ()

    def describe(self) -> str:
        return f"advects the last field along the motion of {self.steps} steps, in windows of {self.window} cells"


def advect_fields(fields: np.ndarray, motion: np.ndarray, horizon: int, periodic_axes: PeriodicAxes) -> np.ndarray:
    """Apply backward semi-Lagrangian advection, from (batch, y, x) to (batch, lead, y, x).

    Each cell's trajectory is traced back through `motion`, and the field is sampled at the departure point. Each lead
    is interpolated only once, which avoids the blurring of repeated interpolation.
    """
    channels = np.concatenate([fields[:, None], motion], axis=1)
    forecast = np.empty((len(fields), horizon, *fields.shape[1:]), np.float32)
    points = make_grid_points(fields.shape[1:]) - motion
    for lead in range(horizon):
        sampled = sample_bilinear(channels, points, periodic_axes)
        forecast[:, lead] = sampled[:, 0]
        points -= sampled[:, 1:]
    return forecast


def _impute_last_frames(frames: np.ndarray, motion: np.ndarray, periodic_axes: PeriodicAxes) -> np.ndarray:
    """Return the last frames, with missing cells advected from earlier frames, or else set to the nearest value."""
    latest = frames[:, -1].copy()
    for age in range(1, frames.shape[1]):
        if not np.isnan(latest).any():
            break
        advected = advect_fields(frames[:, -1 - age], motion, age, periodic_axes)[:, -1]
        latest = np.where(np.isnan(latest), advected, latest)
    for frame, missing in zip(latest, np.isnan(latest), strict=True):
        if missing.any() and not missing.all():
            nearest = distance_transform_edt(missing, return_distances=False, return_indices=True)
            frame[:] = frame[tuple(np.asarray(nearest))]
    return latest


def estimate_motion(frames: np.ndarray, window: float, periodic_axes: PeriodicAxes) -> np.ndarray:
    """Estimate the steady motion of `frames` (batch, step, y, x) by pyramidal Lucas-Kanade least squares.

    The result is in cells per step: the value now at p was at p - motion(p) one step earlier. Coarse levels find large
    displacements, and each finer level refines them. NaN values are ignored.
    """
    shape = frames.shape[2:]
    motion = np.zeros((len(frames), 2, *shape), np.float32)
    if frames.shape[1] < 2:
        return motion
    levels = [_smooth_frames(_compress_range(frames), periodic_axes)]
    while (half := _halve_shape(levels[-1].shape[2:])) != levels[-1].shape[2:]:
        levels.append(_smooth_frames(resize_fields(levels[-1], half, periodic_axes), periodic_axes))
    while window >= _MAX_WINDOW and len(levels) > 1:
        levels, window = levels[1:], window / 2
    for level in reversed(levels):
        motion = _rescale_motion(motion, level.shape[2:], periodic_axes)
        for _ in range(_ITERATIONS):
            terms = _build_normal_equations(level, motion, periodic_axes)
            updated_motion = _solve_motion(terms, motion, window, periodic_axes)
            motion += (updated_motion - motion).clip(-1, 1)  # the linearization is valid for about one cell
    return _rescale_motion(motion, shape, periodic_axes)


def _compress_range(frames: np.ndarray) -> np.ndarray:
    """Apply a unit-invariant arcsinh: linear for typical deviations from the median, logarithmic for large ones.

    Least squares would otherwise be dominated by the few cells of heavy rain, which grow and decay more than they move.
    """
    compressed = np.zeros_like(frames)
    for window, result in zip(frames, compressed, strict=True):
        values = window[~np.isnan(window)]
        deviations = window - (np.median(values) if len(values) else 0)
        magnitudes = np.abs(deviations)
        mean_magnitude = magnitudes[magnitudes > 0].mean() if (magnitudes > 0).any() else 1
        np.arcsinh(deviations / mean_magnitude, out=result)
    return compressed


def _smooth_frames(frames: np.ndarray, periodic_axes: PeriodicAxes) -> np.ndarray:
    """Apply a Gaussian filter with a standard deviation of one cell, which also fills small gaps."""

    def apply_blur(values: np.ndarray) -> np.ndarray:
        return ndimage.gaussian_filter(values, 1, mode=_get_boundary_modes(periodic_axes), radius=2, axes=(2, 3))

    missing = np.isnan(frames)
    if not missing.any():
        return apply_blur(frames)
    weights = apply_blur((~missing).astype(np.float32))
    return apply_blur(np.where(missing, 0, frames)) / np.where(weights > 0.5, weights, np.nan)


def _halve_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple((side + 1) // 2 if side >= 2 * _MIN_SIDE else side for side in shape)


def _rescale_motion(motion: np.ndarray, shape: tuple[int, ...], periodic_axes: PeriodicAxes) -> np.ndarray:
    ratios = np.divide(shape, motion.shape[2:], dtype=np.float32)[:, None, None]
    return resize_fields(motion, shape, periodic_axes) * ratios


def _build_normal_equations(frames: np.ndarray, motion: np.ndarray, periodic_axes: PeriodicAxes) -> np.ndarray:
    """Return each cell's terms of `gradient . motion = -change`, linearized at `motion`, summed over frame pairs.

    The shape is (batch, 5, y, x): the matrix entries yy, yx and xx, then the right-hand side.
    """
    points = make_grid_points(frames.shape[2:]) - motion
    warped, later = sample_bilinear(frames[:, :-1], points, periodic_axes), frames[:, 1:]
    for axis, side in enumerate(frames.shape[2:]):
        if not periodic_axes[axis]:  # inflow across the boundary is unobserved
            warped = np.where(np.abs(points[:, axis, None] - (side - 1) / 2) > side / 2, np.nan, warped)
    dy, dx = (
        ndimage.correlate1d(warped + later, [-0.25, 0, 0.25], 2 + axis, mode=_get_boundary_modes(periodic_axes)[axis])
        for axis in (0, 1)
    )
    explained = dy * motion[:, :1] + dx * motion[:, 1:] - (later - warped)
    dy, dx, explained = np.where(np.isnan(explained), 0, [dy, dx, explained])
    return np.stack(
        [product.sum(axis=1) for product in (dy * dy, dy * dx, dx * dx, dy * explained, dx * explained)], axis=1
    )


def _solve_motion(terms: np.ndarray, motion: np.ndarray, window: float, periodic_axes: PeriodicAxes) -> np.ndarray:
    """Solve over the full grid, then wide windows, then narrow windows, each damped toward the previous solution.

    A dry area thus takes the motion of the nearest rain, and a straight front inherits its unobservable tangential
    motion.
    """
    global_terms = terms.mean(axis=(2, 3), keepdims=True)
    damping = _DAMPING * (global_terms[:, 0] + global_terms[:, 2]) + 1e-9
    motion = motion.mean(axis=(2, 3), keepdims=True)
    for sums in (
        global_terms,
        _apply_triangular_filter(terms, 3 * window, periodic_axes),
        _apply_triangular_filter(terms, window, periodic_axes),
    ):
        yy, yx, xx, along_y, along_x = sums.swapaxes(0, 1)
        yy, xx = yy + damping, xx + damping
        along_y, along_x = along_y + damping * motion[:, 0], along_x + damping * motion[:, 1]
        motion = np.stack([xx * along_y - yx * along_x, yy * along_x - yx * along_y], axis=1)
        motion /= (yy * xx - yx * yx)[:, None]
    return motion


def _apply_triangular_filter(terms: np.ndarray, window: float, periodic_axes: PeriodicAxes) -> np.ndarray:
    """Average under a triangle `window` cells wide at half height, as two box filters of width-independent cost."""
    for _ in range(2):
        terms = ndimage.uniform_filter(terms, int(window) | 1, mode=_get_boundary_modes(periodic_axes), axes=(2, 3))
    return terms


def _get_boundary_modes(periodic_axes: PeriodicAxes) -> list[Literal["wrap", "reflect"]]:
    return ["wrap" if is_periodic else "reflect" for is_periodic in periodic_axes]


def make_grid_points(shape: tuple[int, ...]) -> np.ndarray:
    """Return the coordinates of every cell of a grid of `shape`."""
    return np.indices(shape, np.float32)[None]


def sample_bilinear(fields: np.ndarray, points: np.ndarray, periodic_axes: PeriodicAxes) -> np.ndarray:
    """Interpolate `fields` (batch, channel, y, x) bilinearly at `points`. Out-of-bounds points take the edge value."""
    points = np.broadcast_to(points, (len(fields), *points.shape[1:]))
    result = np.empty((*fields.shape[:2], *points.shape[2:]), np.float32)
    fields, points = (np.require(array, np.float32, ["C", "W"]) for array in (fields, points))
    _sample_bilinear_kernel(fields, points, bool(periodic_axes[0]), bool(periodic_axes[1]), result)
    return result


def resize_fields(fields: np.ndarray, shape: tuple[int, ...], periodic_axes: PeriodicAxes) -> np.ndarray:
    """Resample `fields` to `shape` over the same extent."""
    if fields.shape[2:] == shape:
        return fields
    ratios = np.divide(fields.shape[2:], shape, dtype=np.float32)[:, None, None]
    return sample_bilinear(fields, (make_grid_points(shape) + 0.5) * ratios - 0.5, periodic_axes)


@njit(inline="always")
def _find_bracketing_cells(point: float, side: int, is_periodic: bool) -> tuple[np.uint32, np.uint32, np.float32]:
    """Return the cells on either side of `point` and its offset from the first. They are in bounds even for NaN."""
    if is_periodic:
        point -= side * np.floor(point / side)
    max_point = side if is_periodic else side - 1
    point = min(point, max_point) if point > 0 else 0.0
    low = min(int(point), side - 1)
    high = low + 1
    if high == side:
        high = 0 if is_periodic else low
    return np.uint32(low), np.uint32(high), np.float32(point - low)


@njit(cache=True, nogil=True, error_model="numpy")
def _sample_bilinear_kernel(
    fields: np.ndarray, points: np.ndarray, is_periodic_y: bool, is_periodic_x: bool, result: np.ndarray
) -> None:
    for item in range(len(fields)):
        for y in range(points.shape[2]):
            for x in range(points.shape[3]):
                top, bottom, y_fraction = _find_bracketing_cells(points[item, 0, y, x], fields.shape[2], is_periodic_y)
                left, right, x_fraction = _find_bracketing_cells(points[item, 1, y, x], fields.shape[3], is_periodic_x)
                for channel in range(fields.shape[1]):
                    upper, lower = fields[item, channel, top, left], fields[item, channel, bottom, left]
                    upper += x_fraction * (fields[item, channel, top, right] - upper)
                    lower += x_fraction * (fields[item, channel, bottom, right] - lower)
                    result[item, channel, y, x] = upper + y_fraction * (lower - upper)
