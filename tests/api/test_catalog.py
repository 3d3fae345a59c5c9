"""The model registry's catalog entries, and the page generated from them."""

import runpy
from pathlib import Path

from fieldcast.forecasters.registry import MODELS


def test_catalog_page_is_up_to_date():
    script = runpy.run_path(Path(__file__).parents[2] / "docs" / "catalogue.py")
    assert script["PAGE"].read_text("utf-8") == script["render_page"](), "run python docs/catalogue.py"


def test_every_model_has_usage_advice_and_cost():
    assert all(spec.choose and spec.cost in ("instant", "low", "medium", "high") for spec in MODELS.values())
