"""A self-contained HTML page, whose content security policy blocks all network requests."""

from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from io import BytesIO

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from fieldcast.core.version import __version__
from fieldcast.reporting.animation import MapAnimation
from fieldcast.reporting.maps import MapPanel
from fieldcast.reporting.style import use_plot_style
from fieldcast.reporting.tables import Table, render_html
from fieldcast.runtime.atomic_write import PathLike, write_atomically

_DPI, _CSS_DPI = 170, 100


@dataclass(frozen=True)
class TextBlock:
    """A paragraph, subheading, code listing or warning."""

    text: str
    kind: str = "text"  # or heading, code or warning


@dataclass(frozen=True)
class ListBlock:
    """A bulleted list."""

    items: Sequence[str]
    kind: str = "bullets"  # or verdict


@dataclass(frozen=True)
class TableBlock:
    """A table and its caption."""

    table: Table
    kind = "table"

    def render_html(self) -> str:
        return render_html([self.table])


@dataclass(frozen=True)
class ImageBlock:
    """A PNG image embedded as a data URL."""

    source: str
    size: tuple[int, int]
    description: str
    caption: str
    kind = "image"

    @classmethod
    @use_plot_style()
    def from_figure(cls, figure: Figure, description: str, caption: str = "") -> "ImageBlock":
        figure.set_dpi(_DPI)
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
        image = Image.fromarray(np.asarray(canvas.buffer_rgba()))
        return cls(_to_data_url(image.convert("RGB")), _get_css_size(image), description, caption)


@dataclass(frozen=True, eq=False)
class SliderBlock:
    """Maps with a slider that selects the lead."""

    overlay: str
    frames: Sequence[tuple[str, str]]  # the label and image URL of each lead
    size: tuple[int, int]
    description: str
    caption: str
    kind = "slider"

    @classmethod
    def from_panels(
        cls, panels: Sequence[MapPanel], labels: Sequence[str], description: str, caption: str
    ) -> "SliderBlock":
        animation = MapAnimation.from_panels(panels, _DPI)
        frames = list(zip(labels, map(_to_data_url, animation.iter_frames()), strict=True))
        return cls(_to_data_url(animation.overlay), frames, _get_css_size(animation.overlay), description, caption)


type Block = TextBlock | ListBlock | TableBlock | ImageBlock | SliderBlock


@dataclass(frozen=True)
class HtmlPage:
    """A report: a title, header metadata, and sections of blocks."""

    title: str
    metadata: dict[str, str]
    sections: dict[str, list[Block]] = field(default_factory=dict)  # by heading; empty ones are omitted

    def render_html(self) -> str:
        """Return the page as HTML.

        The script and the style sheet contain no user text, and the content security policy allows only those two, by
        hash.
        """
        templates = Environment(
            loader=PackageLoader(__package__, "assets"),
            autoescape=select_autoescape(["html"]),
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        sections = {heading: blocks for heading, blocks in self.sections.items() if blocks}
        sliders = [block for blocks in sections.values() for block in blocks if isinstance(block, SliderBlock)]
        style = templates.get_template("page.css").render(sliders=sliders)
        script = templates.get_template("page.js").render()
        policy = (
            f"default-src 'none'; img-src data:; style-src {_compute_policy_hash(style)}; "
            f"script-src {_compute_policy_hash(script)}; base-uri 'none'; form-action 'none'"
        )
        context = {"sections": sections, "sliders": sliders, "style": style, "script": script, "policy": policy}
        return templates.get_template("page.html").render(page=self, version=__version__, **context)

    def write(self, path: PathLike) -> None:
        content = self.render_html().encode("utf-8", "replace")  # a file's name need not be valid Unicode
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)


def _compute_policy_hash(text: str) -> str:
    return f"'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'"


def _get_css_size(image: Image.Image) -> tuple[int, int]:
    return round(image.width * _CSS_DPI / _DPI), round(image.height * _CSS_DPI / _DPI)


def _to_data_url(image: Image.Image) -> str:
    content = BytesIO()
    image.save(content, "PNG")
    return f"data:image/png;base64,{b64encode(content.getvalue()).decode()}"
