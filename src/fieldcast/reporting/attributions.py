"""Maps and bar charts of the attributions of a forecast."""

from dataclasses import replace

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import AsinhNorm
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import MaxNLocator

from fieldcast.core.geometry import Geometry
from fieldcast.reporting.map_extent import MapExtent
from fieldcast.reporting.map_layers import GeoreferencedLayer, MeshLayer, build_map_layer
from fieldcast.reporting.style import MISSING_COLOR, NotebookFigure, use_plot_style

_POSITIVE_COLOR, _NEGATIVE_COLOR, _COLORMAP = "#c94741", "#3783bb", "RdBu_r"
_MAX_MAPS, _MAX_BARS, _MIN_LAGS = 4, 12, 24
_MIN_VISIBLE_FRACTION = 0.02
"""Plots are cropped to the cells and lags whose effect is at least this fraction of the largest."""

_MARGIN_CELLS = 6


def draw_attributions(attribution: xr.DataArray, geometry: Geometry, location: int, title: str) -> Figure:
    """Plot `attribution`, of dimensions (variable, lag, *space), for the forecast at `location`.

    Locations without coordinates get bar charts only.
    """
    effects = attribution.values.reshape(*attribution.shape[:2], -1)
    variables, lags = attribution["variable"].values, attribution["lag"].values
    label = f"effect ({attribution.attrs['units']})" if "units" in attribution.attrs else "effect"
    has_index_axes = not any(set(coord.dims) & set(attribution.dims[2:]) for coord in attribution.coords.values())
    layer = None
    if geometry.has_coordinates[location]:
        layer = build_map_layer(geometry, MapExtent(is_y_inverted=has_index_axes), location)
    has_map = layer is not None
    groups = {"By variable": (variables, effects)}
    if not geometry.is_grid and geometry.size > 1:
        groups["By station"] = geometry.get_labels(np.arange(geometry.size)), np.moveaxis(effects, 2, 0)
    with use_plot_style():
        figure = NotebookFigure(13, 8 if has_map else 4.2)
        figure.suptitle(title, wrap=True)
        height_ratios = [4, 3] if has_map else [4]
        *top, bottom = figure.subfigures(len(height_ratios), 1, squeeze=False, height_ratios=height_ratios)[:, 0]
        if layer is not None:
            _draw_attribution_maps(top[0], _select_strongest_fields(effects, variables, lags), layer, location, label)
        by_lag, *group_axes = bottom.subplots(1, 1 + len(groups), width_ratios=[2] + [1] * len(groups))
        _draw_lag_bars(by_lag, lags, effects.swapaxes(0, 1), label)
        for axis, (heading, (names, values)) in zip(group_axes, groups.items(), strict=True):
            _draw_labeled_bars(axis, names, values)
            axis.set(title=heading, xlabel=label)
    return figure


def _select_strongest_fields(effects: np.ndarray, variables: np.ndarray, lags: np.ndarray) -> dict[str, np.ndarray]:
    """Return the total effect at each location, and the fields of the most influential (variable, lag) pairs."""
    total = np.where(np.isnan(effects).all(axis=(0, 1)), np.nan, np.nansum(effects, axis=(0, 1)))
    weights = np.nansum(np.abs(effects), axis=2)
    selected = np.argsort(-weights, axis=None, kind="stable")[: min(_MAX_MAPS - 1, np.count_nonzero(weights))]
    pairs = zip(*np.unravel_index(selected, weights.shape), strict=True)
    return {"All lags and variables": total} | {f"{variables[v]}, lag {lags[lag]}": effects[v, lag] for v, lag in pairs}


def _focus_layer(layer: GeoreferencedLayer, location: int, magnitudes: np.ndarray) -> GeoreferencedLayer:
    """Crop a mesh to the cells around `location` and the visible effects, or order markers with the largest on top."""
    if not isinstance(layer, MeshLayer):
        return replace(layer, cells=layer.cells[np.argsort(magnitudes[layer.cells])])
    is_visible = (magnitudes[layer.cells] >= _MIN_VISIBLE_FRACTION * magnitudes.max()) | (layer.cells == location)
    rows, columns = (
        slice(max(indices.min() - _MARGIN_CELLS, 0), indices.max() + _MARGIN_CELLS + 1)
        for indices in np.nonzero(is_visible)
    )
    return MeshLayer.from_cells(layer.extent, layer.cells[rows, columns], layer.x, layer.y)


def _draw_attribution_maps(
    figure: SubFigure, fields: dict[str, np.ndarray], layer: GeoreferencedLayer, location: int, label: str
) -> None:
    """Draw `fields` on one asinh color scale, because the last value at `location` often dominates."""
    magnitudes = np.nan_to_num(np.abs(list(fields.values()))).max(axis=0)
    limit = magnitudes.max() or 1
    scale = ScalarMappable(AsinhNorm(limit / 8, -limit, limit), _COLORMAP)
    scale.set_cmap(scale.get_cmap().with_extremes(bad=MISSING_COLOR))
    layer = _focus_layer(layer, location, magnitudes)
    axes = figure.subplots(1, len(fields), squeeze=False)[0]
    for axis, (name, field) in zip(axes, fields.items(), strict=True):
        layer.draw(axis, field, scale)
        axis.plot(layer.x[location], layer.y[location], "o", color="black", fillstyle="none", markersize=18, zorder=4)
        axis.label_outer()
        axis.set_title(name)
    colorbar_levels = limit * np.array([-1, -0.3, -0.1, 0, 0.1, 0.3, 1])
    colorbar_label = f"{label}; the ring marks the location, and grey is missing"
    figure.colorbar(
        scale,
        ax=axes,
        location="bottom",
        shrink=0.5,
        aspect=40,
        ticks=colorbar_levels,
        format="%.2g",
        label=colorbar_label,
    ).minorticks_off()


def _sum_by_sign(effects: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sums of the positive and of the negative `effects` over all axes but the first."""
    flat = np.nan_to_num(effects).reshape(len(effects), -1)
    return flat.clip(min=0).sum(axis=1), flat.clip(max=0).sum(axis=1)


def _draw_lag_bars(axis: Axes, lags: np.ndarray, effects: np.ndarray, label: str) -> None:
    """Draw the effects by lag. Negligible long lags are omitted, and their sum is given in the title."""
    positive, negative = _sum_by_sign(effects)
    magnitudes, heading = positive - negative, "By lag"
    max_lag = max(_MIN_LAGS, lags[magnitudes >= _MIN_VISIBLE_FRACTION * magnitudes.max()].max())
    if (is_omitted := lags > max_lag).any():
        heading += f" (those beyond {max_lag} add {(positive + negative)[is_omitted].sum():+.2g})"
        lags, positive, negative = lags[~is_omitted], positive[~is_omitted], negative[~is_omitted]
    axis.bar(lags, positive, color=_POSITIVE_COLOR, label="positive")
    axis.bar(lags, negative, color=_NEGATIVE_COLOR, label="negative")
    axis.plot(lags, positive + negative, ".", color="black", markersize=np.clip(300 / len(lags), 2, 7), label="net")
    axis.axhline(0, color="0.3", linewidth=0.6)
    future_note = "; 0 and below are known future inputs" if lags.min() < 1 else ""
    axis.set(title=heading, xlabel=f"lag (1 is the last step{future_note})", ylabel=label)
    axis.use_sticky_edges = False
    axis.set_xlim(lags.max() + 0.6, lags.min() - 0.6)
    axis.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axis.legend(frameon=False)


def _draw_labeled_bars(axis: Axes, names: np.ndarray, effects: np.ndarray) -> None:
    """Draw horizontal bars for the `names` with the largest absolute `effects`."""
    positive, negative = _sum_by_sign(effects)
    selected = np.argsort(negative - positive, kind="stable")[:_MAX_BARS]
    rows = np.arange(len(selected))
    axis.barh(rows, positive[selected], color=_POSITIVE_COLOR)
    axis.barh(rows, negative[selected], color=_NEGATIVE_COLOR)
    axis.plot((positive + negative)[selected], rows, ".", color="black")
    axis.axvline(0, color="0.3", linewidth=0.6)
    axis.use_sticky_edges = False
    axis.set_yticks(rows, [str(name)[:30] for name in names[selected]], parse_math=False)
    axis.set_ylim(max(len(rows), 4) - 0.4, -0.6)
