"""Figures of several maps, with one colorbar per color scale."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.collections import Collection

from fieldcast.reporting.color_scales import ColorScale
from fieldcast.reporting.map_layers import MapLayer
from fieldcast.reporting.style import PAGE_WIDTH, NotebookFigure, use_plot_style

_MAX_MAP_HEIGHT = 4.4  # inches


@dataclass(frozen=True, eq=False)
class MapPanel:
    """One map: its title, its layer, the values at each lead and their color scale."""

    title: str
    layer: MapLayer
    values: np.ndarray  # (lead, location)
    scale: ColorScale


def arrange_panels(panels: Sequence[MapPanel]) -> list[list[MapPanel]]:
    """Arrange `panels` in one row, or in one column if the maps are wide."""
    if panels[0].layer.extent.is_wide:
        return [[panel] for panel in panels]
    return [list(panels)]


@use_plot_style()
def draw_maps(rows: Sequence[Sequence[MapPanel]], title: str = "") -> tuple[NotebookFigure, list[Collection]]:
    """Draw the first lead of each panel in `rows`. Return the figure and each panel's color-mapped artist."""
    aspect_ratio, columns = rows[0][0].layer.extent.aspect_ratio, len(rows[0])
    panels = [panel for row in rows for panel in row]
    scales = list(dict.fromkeys(panel.scale for panel in panels))
    is_single_column = columns == 1
    margin = 1.7 if is_single_column else 0.6 + 0.25 * columns
    width = min((PAGE_WIDTH - margin) / columns, _MAX_MAP_HEIGHT / aspect_ratio)
    height = len(rows) * (width * aspect_ratio + 0.35) + (0.4 if is_single_column else 1.05) + (0.3 if title else 0)
    figure = NotebookFigure(max(columns * width + margin, 2.8 * columns), height, "compressed")
    axes = figure.subplots(len(rows), columns, squeeze=False).ravel()
    artists = []
    for index, (axis, panel) in enumerate(zip(axes, panels, strict=False)):
        artists.append(panel.layer.draw(axis, panel.values[0], panel.scale.mappable))
        axis.set_title(panel.title)
        if index % columns:
            axis.set(ylabel="", yticklabels=[])
        if index + columns < len(panels):
            axis.set(xlabel="", xticklabels=[])
    for axis in axes[len(panels) :]:
        axis.remove()
    for scale in scales:
        scale_axes = [axis for axis, panel in zip(axes, panels, strict=False) if panel.scale is scale]
        length = len(scale_axes) * width * aspect_ratio if is_single_column else min(len(scale_axes), columns) * width
        placement = {"location": "right", "pad": 0.02} if is_single_column else {"location": "bottom", "pad": 0.03}
        scale.draw_colorbar(figure, ax=scale_axes, aspect=length / 0.13, **placement)
    if title:
        figure.suptitle(title, wrap=True)
    return figure, artists
