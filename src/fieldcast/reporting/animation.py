"""Animation of maps over leads. Matplotlib renders the maps once, and each frame is then a color lookup."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg, RendererAgg
from matplotlib.collections import Collection
from matplotlib.colors import ListedColormap, NoNorm
from matplotlib.font_manager import findfont
from PIL import Image, ImageDraw, ImageFont

from fieldcast.reporting.map_layers import ScatterLayer
from fieldcast.reporting.maps import MapPanel, arrange_panels, draw_maps
from fieldcast.reporting.style import TEXT_COLOR, use_plot_style

_GIF_DPI, _CAPTION_HEIGHT = 100, 30
_FRAME_MILLISECONDS, _LAST_FRAME_MILLISECONDS = 450, 1500


@dataclass(frozen=True, eq=False)
class MapAnimation:
    """A static overlay and a pixel-to-value index, from which the frame of any lead is composed."""

    panels: Sequence[MapPanel]
    overlay: Image.Image  # axes, coastlines and colorbars on a transparent background
    pixel_indices: np.ndarray  # per pixel: 0, or the 1-based index of its value across all panels

    @classmethod
    @use_plot_style()
    def from_panels(cls, panels: Sequence[MapPanel], dpi: int) -> "MapAnimation":
        index_panels = [replace(panel, values=np.arange(panel.values.shape[1], dtype=float)[None]) for panel in panels]
        figure, artists = draw_maps(arrange_panels(index_panels))
        figure.set(dpi=dpi, facecolor="none")
        for axis in figure.axes:
            axis.set_facecolor("none")
        for artist in artists:
            artist.set_visible(False)
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
        overlay, renderer = np.array(canvas.buffer_rgba()), canvas.get_renderer()
        pixel_indices, offset = np.zeros(overlay.shape[:2], np.int32), 1
        for panel, artist in zip(panels, artists, strict=True):
            value_indices = _render_value_indices(artist, panel.values.shape[1], renderer)
            pixel_indices = np.where(value_indices < 0, pixel_indices, value_indices + offset)
            offset += panel.values.shape[1]
            if isinstance(panel.layer, ScatterLayer):
                overlay[value_indices >= 0] = 0
            if np.any(artist.get_linewidth()) and len(artist.get_edgecolor()):
                overlay = _add_outlines(overlay, artist, renderer)
        return cls(panels, Image.fromarray(overlay), pixel_indices)

    def iter_frames(self) -> Iterator[Image.Image]:
        """Yield a palette image for each lead, to be composited under `overlay`."""
        scales = list(dict.fromkeys(panel.scale for panel in self.panels))
        palette_offsets = dict(zip(scales, np.cumsum([1, *(len(scale.palette) for scale in scales)]), strict=False))
        palette = np.round(255 * np.vstack([np.ones(4), *(scale.palette for scale in scales)])[:, :3]).astype(np.uint8)
        for lead in range(len(self.panels[0].values)):
            codes = [np.zeros(1, int)]  # the background
            for panel in self.panels:
                codes.append(palette_offsets[panel.scale] + panel.scale.to_palette_indices(panel.values[lead]))
            frame = Image.fromarray(np.concatenate(codes).astype(np.uint8)[self.pixel_indices])
            frame.putpalette(palette.tobytes())
            yield frame


def write_gif(panels: Sequence[MapPanel], captions: Sequence[str], path: Path) -> None:
    """Write `panels` to `path` as a looping GIF, with one frame and caption per lead."""
    animation = MapAnimation.from_panels(panels, _GIF_DPI)
    font = ImageFont.truetype(findfont("DejaVu Sans"), 13)
    width, height = animation.overlay.size
    images = []
    for frame, caption in zip(animation.iter_frames(), captions, strict=True):
        image = Image.new("RGB", (width, height + _CAPTION_HEIGHT), "white")
        image.paste(Image.alpha_composite(frame.convert("RGBA"), animation.overlay), (0, _CAPTION_HEIGHT))
        ImageDraw.Draw(image).text((width / 2, _CAPTION_HEIGHT / 2), caption, TEXT_COLOR, font, "mm")
        images.append(image.quantize(method=Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE))
    durations = [_FRAME_MILLISECONDS] * (len(images) - 1) + [_LAST_FRAME_MILLISECONDS]
    duration = durations if len(images) > 1 else _LAST_FRAME_MILLISECONDS
    images[0].save(path, "GIF", save_all=True, append_images=images[1:], duration=duration, loop=0)


def _render_value_indices(artist: Collection, count: int, renderer: RendererAgg) -> np.ndarray:
    """Return the index of the value at each pixel, or -1, by drawing each value with its index encoded as RGB."""
    rgb_codes = (np.arange(count)[:, None] >> [0, 8, 16]) & 255
    edge_colors = artist.get_edgecolor()
    artist.set_array(np.ma.fix_invalid(np.asanyarray(artist.get_array()), fill_value=0).astype(int))
    artist.set(norm=NoNorm(), cmap=ListedColormap(rgb_codes / 255).with_extremes(bad="none"))
    artist.set(visible=True, antialiased=False, rasterized=False, edgecolor="none")
    pixels = _render_artist(artist, renderer).astype(np.int32)
    artist.set_edgecolor(edge_colors)
    return np.where(pixels[..., 3] == 255, pixels[..., :3] @ [1, 2**8, 2**16], -1)


def _add_outlines(overlay: np.ndarray, artist: Collection, renderer: RendererAgg) -> np.ndarray:
    """Return `overlay` with the outlines of `artist` beneath it.

    Shapes are rendered with black fill and white edges, so that a marker hides the outlines of those under it.
    """
    color = np.asarray(artist.get_edgecolor())[0]
    artist.set(array=None, facecolor="black", edgecolor="white", antialiased=True)
    pixels = _render_artist(artist, renderer).astype(float)
    outlines = np.empty_like(overlay)
    outlines[..., :3], outlines[..., 3] = 255 * color[:3], pixels[..., 0] * pixels[..., 3] / 255
    return np.array(Image.alpha_composite(Image.fromarray(outlines), Image.fromarray(overlay)))


def _render_artist(artist: Collection, renderer: RendererAgg) -> np.ndarray:
    """Render only `artist` and return the RGBA pixels."""
    renderer.clear()
    artist.draw(renderer)
    return np.asarray(renderer.buffer_rgba())
