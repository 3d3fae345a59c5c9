"""Discrete color scales for values, errors and magnitudes."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any, Literal

import numpy as np
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colorbar import Colorbar
from matplotlib.colors import BoundaryNorm, ListedColormap, to_rgba
from matplotlib.figure import FigureBase
from matplotlib.ticker import MaxNLocator

from fieldcast.reporting.style import MISSING_COLOR

type ScaleType = Literal["plain", "amount", "direction"]
"""An amount, such as precipitation, is often zero and has a heavy tail."""

_TAIL_FRACTION = 0.002
"""The fraction of values in each tail that a scale may exclude, if they would take up much of its range."""

_MAX_SAMPLE_SIZE = 2**19
_ZERO_COLOR = (1.0, 1.0, 1.0, 1.0)
_DARKENING_FACTORS = (0.55, 0.55, 0.55, 1.0)  # RGBA


@dataclass(frozen=True, eq=False)
class ColorScale:
    """A discrete color scale, so that values can be read from a map. Maps that are compared share one scale."""

    edges: np.ndarray
    colors: np.ndarray  # RGBA: below the first edge, for each bin, and from the last edge upward
    label: str
    label_values: np.ndarray
    is_clipped: tuple[bool, bool] = (False, False)  # whether any value is below, and above, the range

    @classmethod
    def from_values(cls, scale_type: ScaleType, label: str, *fields: np.ndarray) -> "ColorScale":
        """Build a scale that covers `fields`: cyclic for directions, logarithmic for amounts, otherwise linear."""
        if scale_type == "direction":
            edges = np.arange(0, 361, 15.0)
            colors = _sample_colormap("twilight_shifted", 24, 0.02, 0.98)
            return cls._from_edges(edges, colors, label, edges[::6], fields)
        sample = _sample_finite_values(fields)
        if scale_type == "amount" and (sample > 0).any():
            edges = np.r_[0, _compute_log_edges(np.quantile(sample[sample > 0], 1 - _TAIL_FRACTION), 9)]
            colors = np.vstack([_ZERO_COLOR, _sample_colormap("YlGnBu", len(edges) - 2, 0.12, 1)])
            return cls._from_edges(edges, colors, label, edges, [field.clip(min=0) for field in fields])
        edges = _compute_linear_edges(*_compute_robust_range(sample), 28)
        colors = _sample_colormap("viridis", len(edges) - 1, 0.08, 1)
        return cls._from_edges(edges, colors, label, _select_label_values(edges), fields)

    @classmethod
    def from_errors(cls, scale_type: ScaleType, label: str, *fields: np.ndarray) -> "ColorScale":
        """Build a diverging scale for `fields` that is symmetric about zero, the center of the lightest bin."""
        magnitudes = np.abs(_sample_finite_values(fields))
        if scale_type == "amount" and magnitudes.any():
            positive_edges = _compute_log_edges(np.quantile(magnitudes[magnitudes > 0], 1 - _TAIL_FRACTION), 6)
            label_values = np.r_[0, positive_edges[1::2]]
        else:
            linear_edges = _compute_linear_edges(0, _compute_robust_range(magnitudes)[1] or 1, 8)
            bin_width = linear_edges[1]
            positive_edges = np.r_[linear_edges[1:], linear_edges[-1] + bin_width] - bin_width / 2
            label_stride = ceil(len(linear_edges) / 4)
            label_values = np.r_[0, linear_edges[label_stride::label_stride]]
        edges = np.r_[-positive_edges[::-1], positive_edges]
        colors = _sample_colormap("RdBu_r", len(edges) - 1, 0.03, 0.97)
        return cls._from_edges(edges, colors, label, np.unique(np.r_[-label_values, label_values]) + 0.0, fields)

    @classmethod
    def from_magnitudes(cls, label: str, *fields: np.ndarray) -> "ColorScale":
        """Build a sequential scale from zero, so that small differences between locations are not exaggerated."""
        edges = _compute_linear_edges(0, _compute_robust_range(_sample_finite_values(fields))[1] or 1, 16)
        colors = _sample_colormap("YlOrBr", len(edges) - 1, 0.03, 0.97)
        return cls._from_edges(edges, colors, label, _select_label_values(edges), fields)

    @classmethod
    def _from_edges(
        cls,
        edges: np.ndarray,
        bin_colors: np.ndarray,
        label: str,
        label_values: np.ndarray,
        fields: Sequence[np.ndarray],
    ) -> "ColorScale":
        """Build a scale from `edges` and `bin_colors`, with darker colors for out-of-range values in `fields`."""
        has_below = any((field < edges[0]).any() for field in fields)
        has_above = any((field > edges[-1]).any() for field in fields)
        under = bin_colors[0] * _DARKENING_FACTORS if has_below else bin_colors[0]
        over = bin_colors[-1] * _DARKENING_FACTORS if has_above else bin_colors[-1]
        return cls(edges, np.vstack([under, bin_colors, over]), label, label_values, (has_below, has_above))

    @property
    def palette(self) -> np.ndarray:
        """The RGBA color of each index that `to_palette_indices` returns."""
        return np.vstack([self.colors, to_rgba(MISSING_COLOR)])

    def to_palette_indices(self, values: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(values), len(self.colors), np.searchsorted(self.edges, values, side="right"))

    @property
    def mappable(self) -> ScalarMappable:
        under, *bin_colors, over = self.colors
        colormap = ListedColormap(bin_colors).with_extremes(bad=MISSING_COLOR, under=under, over=over)
        return ScalarMappable(BoundaryNorm(self.edges, len(bin_colors)), colormap)

    def draw_colorbar(self, figure: FigureBase, **placement: Any) -> Colorbar:
        extensions = {(False, False): "neither", (True, False): "min", (False, True): "max", (True, True): "both"}
        extend = extensions[self.is_clipped]
        colorbar = figure.colorbar(self.mappable, extend=extend, ticks=self.label_values, format="{x:.6g}", **placement)
        colorbar.set_label(self.label)
        colorbar.minorticks_off()
        return colorbar


def _sample_finite_values(fields: tuple[np.ndarray, ...]) -> np.ndarray:
    """Return a sample of the finite values in `fields` that includes their minimum and maximum."""
    values = np.concatenate([field[np.isfinite(field)] for field in fields])
    if not len(values):
        return np.zeros(1)
    sample = np.random.default_rng(0).choice(values, _MAX_SAMPLE_SIZE) if len(values) > _MAX_SAMPLE_SIZE else values
    return np.r_[sample, values.min(), values.max()].astype(float)


def _compute_robust_range(sample: np.ndarray) -> tuple[float, float]:
    """Return the range of `sample`, excluding a tail if it would extend the range by more than 15%."""
    minimum, low, high, maximum = np.quantile(sample, [0, _TAIL_FRACTION, 1 - _TAIL_FRACTION, 1])
    tolerance = 0.15 * (high - low) or np.inf
    return minimum if low - minimum <= tolerance else low, maximum if maximum - high <= tolerance else high


def _compute_linear_edges(low: float, high: float, max_bins: int) -> np.ndarray:
    """Return evenly spaced round edges of at most `max_bins` bins that cover `low` to `high`."""
    if high - low <= 1e-6 * abs(high):
        low, high = low - (0.01 * abs(low) or 1), high + (0.01 * abs(high) or 1)
    return np.asarray(MaxNLocator(max_bins, steps=[1, 2, 2.5, 5, 10]).tick_values(low, high))


def _select_label_values(edges: np.ndarray) -> np.ndarray:
    """Return the regularly spaced `edges` to label on the colorbar."""
    step = edges[1] - edges[0]
    stride = next((candidate for candidate in (1, 2, 4) if len(edges) <= 8 * candidate), 5)
    return edges[np.round(edges / step) % stride == 0]


def _compute_log_edges(upper_limit: float, count: int) -> np.ndarray:
    """Return `count` terms of the series 1, 2, 5, 10, ..., ending with the first that reaches `upper_limit`."""
    series = np.outer(10.0 ** (np.floor(np.log10(upper_limit)) + np.arange(-count, 2)), [1, 2, 5]).ravel()
    return series[: np.searchsorted(series, upper_limit) + 1][-count:]


def _sample_colormap(name: str, count: int, low: float, high: float) -> np.ndarray:
    """Return `count` colors of the colormap `name`, evenly spaced from `low` to `high`."""
    return colormaps[name](np.linspace(low, high, count))
