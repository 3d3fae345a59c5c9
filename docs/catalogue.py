"""Generate catalogue.md from the model registry."""

from collections.abc import Iterable
from itertools import groupby
from pathlib import Path

from fieldcast.forecasters.registry import MODELS, ModelSpec

PAGE = Path(__file__).with_suffix(".md")
HEADER = """# Catalogue of models

<!-- `python docs/catalogue.py` writes this page from the registry. -->

The cost column ranks the time of a default fit. The advice on when to choose a model is a judgment, not a measurement.
[Options](options.md) lists the options that all models share, and `fieldcast models NAME` lists a model's settings.
"""


def render_table(columns: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    return "\n" + "".join(f"| {' | '.join(cells)} |\n" for cells in (columns, ["---"] * len(columns), *rows))


def render_section(family: str, specs: list[ModelSpec]) -> str:
    """Render the guidance and the sources of one `family` as two tables, since one would be too wide."""
    uses = [
        (f"`{spec.name}`", spec.summary, "grids, stations" if spec.stations else "grids", spec.cost, spec.choose)
        for spec in specs
    ]
    sources = [(f"`{spec.name}`", spec.paper, spec.departs) for spec in specs if spec.paper or spec.departs]
    text = f"\n## {family.title()}\n" + render_table(
        ("model", "description", "data", "cost", "when to choose it"), uses
    )
    return text + (render_table(("model", "paper", "differences from the paper"), sources) if sources else "")


def render_page() -> str:
    families = groupby(MODELS.values(), lambda spec: spec.family)
    return HEADER + "".join(render_section(family, list(specs)) for family, specs in families)


if __name__ == "__main__":
    PAGE.write_text(render_page(), "utf-8")
