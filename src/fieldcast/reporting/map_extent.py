"""The area that a map shows: its projection, limits, axes and coastlines."""

from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.collections import LineCollection
from matplotlib.ticker import FuncFormatter, MaxNLocator

_FULL_CIRCLE = 360
_MAX_WIDE_ASPECT_RATIO = 0.45


@dataclass(frozen=True)
class MapExtent:
    """The area that a map shows, with its axes and coastlines.

    On a geographic map, x and y are degrees and x may exceed 180. If `pole` is set, they are projected coordinates.
    """

    is_geographic: bool = False
    pole: int = 0  # 1 for the north, -1 for the south
    axis_labels: tuple[str, str] = ("x", "y")  # used on non-geographic maps
    is_y_inverted: bool = False  # as in an image, whose first row is at the top
    x: tuple[float, float] = (0, 1)
    y: tuple[float, float] = (0, 1)

    def project(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Apply the azimuthal equidistant projection if `pole` is set, and otherwise return `x` and `y`."""
        if not self.pole:
            return x, y
        radius = 90 - self.pole * y
        return radius * np.sin(np.radians(x)), -self.pole * radius * np.cos(np.radians(x))

    def fit_bounds(self, x: np.ndarray, y: np.ndarray) -> "MapExtent":
        """Return a copy whose limits are the bounds of `x` and `y`."""
        low, high = (-90, 90) if self.is_in_degrees else (-np.inf, np.inf)
        return replace(self, x=(x.min(), x.max()), y=(max(y.min(), low), min(y.max(), high)))

    def fit_with_margin(self, x: np.ndarray, y: np.ndarray) -> "MapExtent":
        """Return a copy that contains `x` and `y` with a margin and a moderate aspect ratio."""
        x_scale = replace(self, y=(y.min(), y.max())).x_scale
        width, height = np.ptp(x) * x_scale, np.ptp(y)
        margin = 0.14 * max(width, height) or 1
        half_width, half_height = max(width, 0.5 * height) / 2 + margin, max(height, 0.5 * width) / 2 + margin
        if self.is_in_degrees:
            half_width = min(half_width / x_scale, 185)
        center_x, center_y = (x.min() + x.max()) / 2, (y.min() + y.max()) / 2
        signs = np.array([-1, 1])
        return self.fit_bounds(center_x + signs * half_width, center_y + signs * half_height)

    @property
    def is_in_degrees(self) -> bool:
        return self.is_geographic and not self.pole

    @property
    def x_scale(self) -> float:
        """The length of a unit of x relative to a unit of y, at the center of the map."""
        return max(np.cos(np.radians(np.mean(self.y))), 0.2) if self.is_in_degrees else 1

    @property
    def aspect_ratio(self) -> float:
        """Height divided by width, clipped so that a very thin strip stays visible."""
        return float(np.clip(np.ptp(self.y) / max(np.ptp(self.x) * self.x_scale, 1e-12), 0.08, 3))

    @property
    def is_wide(self) -> bool:
        return self.aspect_ratio < _MAX_WIDE_ASPECT_RATIO

    @property
    def longitude_offsets(self) -> list[int]:
        """The multiples of 360 to add to longitudes in -180..180 to cover the extent."""
        if not self.is_in_degrees:
            return [0]
        first, last = (int((limit + 180) // _FULL_CIRCLE) for limit in self.x)
        return [_FULL_CIRCLE * revolution for revolution in range(first, last + 1)]

    def draw(self, axis: Axes) -> None:
        """Apply the limits to `axis`, and draw its labels and coastlines."""
        axis.set(xlim=self.x, ylim=self.y[::-1] if self.is_y_inverted else self.y, box_aspect=self.aspect_ratio)
        axis.spines[:].set_visible(True)
        if self.is_geographic:
            coastlines = LineCollection(self._select_coastlines(), colors="black", linewidths=0.6, zorder=2)
            axis.add_collection(coastlines, autolim=False)
        if self.pole:
            axis.set(xticks=[], yticks=[])
        elif self.is_geographic:
            x_bins, y_bins = (8, 3) if self.is_wide else (4, 6)
            _set_degree_ticks(axis.xaxis, self.x, "EW", x_bins)
            _set_degree_ticks(axis.yaxis, self.y, "NS", y_bins)
        else:
            axis.set(xlabel=self.axis_labels[0], ylabel=self.axis_labels[1])
            axis.locator_params(nbins=4, integer=self.is_y_inverted)

    def _select_coastlines(self) -> list[np.ndarray]:
        lines, low, high = _load_coastlines()
        if self.pole:
            in_hemisphere = np.flatnonzero(np.maximum(self.pole * low[:, 1], self.pole * high[:, 1]) > 0)
            return [np.column_stack(self.project(*lines[index].T)) for index in in_hemisphere]
        visible_lines = []
        for offset in self.longitude_offsets:
            is_visible = (low <= [self.x[1] - offset, self.y[1]]) & (high >= [self.x[0] - offset, self.y[0]])
            visible_lines += [lines[index] + [offset, 0] for index in np.flatnonzero(is_visible.all(axis=1))]
        return visible_lines


def _set_degree_ticks(axis: Axis, limits: tuple[float, float], hemispheres: str, max_bins: int) -> None:
    steps = [1, 3, 6, 9] if np.ptp(limits) > 170 else [1, 2, 5]
    axis.set_major_locator(MaxNLocator(max_bins, steps=steps))
    axis.set_major_formatter(FuncFormatter(lambda value, _: format_degrees(value, hemispheres)))


def format_degrees(value: float, hemispheres: str) -> str:
    """Format `value` as in 10°W. `hemispheres` is "EW" or "NS"."""
    value = round((value + 180) % _FULL_CIRCLE - 180, 4)
    hemisphere = hemispheres[1] if value < 0 else hemispheres[0]
    return f"{abs(value):g}°{hemisphere if value % 180 else ''}"


def unwrap_longitudes(longitudes: np.ndarray) -> np.ndarray:
    """Shift `longitudes` by multiples of 360 to start after their widest gap, so that a region is contiguous.

    A global grid keeps its original start.
    """
    wrapped = np.unique(longitudes % _FULL_CIRCLE)
    gaps = np.diff(wrapped, prepend=wrapped[-1] - _FULL_CIRCLE)
    west = longitudes.min()
    if 1.5 * gaps[np.searchsorted(wrapped, west % _FULL_CIRCLE)] < gaps.max():
        west = wrapped[gaps.argmax()]
    return west + (longitudes - west + 1e-9) % _FULL_CIRCLE - 1e-9


@cache
def _load_coastlines() -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
    """Return Natural Earth's 1:50m coastlines as (longitude, latitude) arrays, and each one's minimum and maximum."""
    with (files(__package__) / "assets" / "coastlines.npz").open("rb") as file, np.load(file) as stored:
        points = stored["steps"].T.cumsum(axis=0) * stored["unit"]
        starts = np.r_[0, stored["lengths"].cumsum()[:-1]]
    return np.split(points, starts[1:]), np.minimum.reduceat(points, starts), np.maximum.reduceat(points, starts)
