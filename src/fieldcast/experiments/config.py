"""The configuration of an experiment (a recipe), and its loading from TOML."""

import tomllib
from itertools import combinations
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PositiveInt, model_validator

from fieldcast.core.config import Settings
from fieldcast.core.errors import make_unknown_name_error

_CONFIG_DIRECTORY = Path(__file__).parent / "configs"

OptionTable = Annotated[
    dict[str, Any],
    AfterValidator(lambda table: {name: None if value == "none" else value for name, value in table.items()}),
]
"""TOML has no null, so "none" stands for it, as on the command line."""


class DatasetSizes(Settings):
    """The amount of data to generate or keep."""

    clips: PositiveInt = Field(10_000, description="Clips to train on.")
    test_clips: PositiveInt = Field(10_000, description="Clips of Moving MNIST to score.")
    fresh: bool = Field(False, description="Draw new clips of Moving MNIST for each epoch.")
    cells: PositiveInt | None = Field(None, description="Maximum cells per frame; larger frames are block-averaged.")
    steps: PositiveInt | None = Field(None, description="Number of most recent steps of a record to keep.")


class ModelVariant(Settings):
    """One row of the paper's results table: a model, its options and its published scores."""

    model: str
    published: dict[str, float] = Field({}, description="The paper's scores, which apply to the first table.")
    fit: OptionTable = Field({}, description="Options at both sizes.")
    full: OptionTable = Field({}, description="Options at the published size only.")
    small: OptionTable = Field({}, description="Options at the small size only.")
    reference: bool = Field(False, description="Whether this is a reference row, which takes no shared options.")


class ExperimentSize(Settings):
    """The settings that differ between the published size and the small size."""

    seeds: PositiveInt
    sizes: OptionTable = Field({}, description="Fields of `DatasetSizes`.")
    lengths: dict[str, PositiveInt] = Field({}, description="Overrides of the recipe's history and horizon.")
    networks: OptionTable = Field({}, description="Options for every network.")
    differences: tuple[str, ...] = ()


class ExperimentConfig(Settings):
    """An experiment: its data, task, metrics and rows, and its known differences from the paper."""

    name: str
    title: str
    needs: str = Field(description="A one-line description of the required data.")
    request: str = Field("", description="Code that downloads it.")
    preparation: Literal["digits", "harder_digits", "actions", "years", "anomalies", "variables"]
    history: PositiveInt
    horizon: PositiveInt
    metrics: tuple[str, ...] = Field(min_length=1, description="Rows are ranked by the first, lowest first.")
    scoring: dict[str, Any] = Field({}, description="Options of `evaluate`.")
    fit: OptionTable = Field({}, description="Options for every row except the references.")
    setup: dict[str, str] = Field({}, description="The paper's data, with the keys of `ExperimentData.properties`.")
    claims: tuple[tuple[str, str], ...] = Field((), description="(better, worse) rows; by default from the scores.")
    differences: tuple[str, ...] = Field((), description="Differences from the paper at any size and with any data.")
    rows: dict[str, ModelVariant]
    full: ExperimentSize
    small: ExperimentSize

    @model_validator(mode="after")
    def _validate_references(self) -> Self:
        if {name for pair in self.claims for name in pair} - self.rows.keys():
            raise ValueError("`claims` refers to a row that is not in `rows`")
        if {metric for row in self.rows.values() for metric in row.published} - set(self.metrics):
            raise ValueError("`published` has a metric that is not in `metrics`")
        return self

    @property
    def ranked_pairs(self) -> tuple[tuple[str, str], ...]:
        """The (better, worse) pairs of rows according to the paper."""
        published_scores = {
            name: row.published.get(self.metrics[0], 0) for name, row in self.rows.items() if row.published
        }
        return self.claims or tuple(combinations(sorted(published_scores, key=published_scores.__getitem__), 2))


def list_recipes() -> list[str]:
    return sorted(path.stem for path in _CONFIG_DIRECTORY.glob("*.toml"))


def load_recipe(name: str) -> ExperimentConfig:
    if name not in list_recipes():
        raise make_unknown_name_error("recipe", name, list_recipes())
    return ExperimentConfig(name=name, **_read_config_table(name))


def _read_config_table(name: str) -> dict[str, Any]:
    """Read the TOML file `name`, merged over the files that it lists in `extends`."""
    local_table = tomllib.loads((_CONFIG_DIRECTORY / f"{name}.toml").read_text("utf-8"))
    table: dict[str, Any] = {}
    for part in (*map(_read_config_table, local_table.pop("extends", ())), local_table):
        table = _merge_tables(table, part)
    return table


def _merge_tables(base: Any, override: Any) -> Any:
    """Merge `override` into `base`: tables recursively, lists by concatenation, and other values by replacement."""
    if isinstance(base, dict):
        return base | {name: _merge_tables(base.get(name), value) for name, value in override.items()}
    return base + override if isinstance(base, list) else override
