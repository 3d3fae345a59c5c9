"""The plan of an experiment: a recipe combined with the user's options."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import Field, PositiveInt

from fieldcast.core.config import Names, Settings, parse_names, select_fields
from fieldcast.core.errors import OptionError, UnknownOptionError, make_unknown_name_error
from fieldcast.experiments.clip_datasets import prepare_kth, prepare_moving_mnist
from fieldcast.experiments.config import DatasetSizes, ExperimentConfig, ExperimentSize, ModelVariant
from fieldcast.experiments.datasets import DatasetRequest, ExperimentData
from fieldcast.experiments.record_datasets import prepare_monthly_anomalies, prepare_multivariate, prepare_yearly_split
from fieldcast.forecasters.registry import get_model_spec
from fieldcast.io.options import ReadOptions
from fieldcast.training.config import SHARED_OPTIONS, list_model_settings_classes, resolve_config

PERSISTENCE = "persistence"

_DATASET_BUILDERS: dict[str, Callable[[DatasetRequest], ExperimentData]] = {
    "digits": prepare_moving_mnist,
    "harder_digits": partial(prepare_moving_mnist, with_generalization_tests=True),
    "actions": prepare_kth,
    "years": prepare_yearly_split,
    "anomalies": prepare_monthly_anomalies,
    "variables": prepare_multivariate,
}
_FIXED_OPTION_HINTS = {
    "seed": "Pass `seeds`, the number of seeds to run.",
    "model": "Pass `models` to select rows.",
    **dict.fromkeys(("validation", "calibration", "covariates", "known", "static"), "Use `fit` for another set-up."),
}


class _ExperimentOptions(Settings):
    """The options that select the rows, seeds, targets and window lengths of an experiment."""

    models: Names = ()
    seeds: int | None = Field(None, ge=1, le=1000)
    target: Names = ()
    history: PositiveInt
    horizon: PositiveInt


@dataclass(frozen=True)
class ExperimentPlan:
    """A recipe at one size, combined with the user's options and validated before any data is read."""

    recipe: ExperimentConfig
    is_small: bool
    seed_count: int
    rows: Mapping[str, ModelVariant]  # the rows to run; persistence is first, so that data errors surface early
    dataset_request: DatasetRequest
    user_options: Mapping[str, Any]  # the user's options for the fits

    @classmethod
    def from_config(
        cls, recipe: ExperimentConfig, small: bool, source: Any, options: Mapping[str, Any]
    ) -> "ExperimentPlan":
        size = recipe.small if small else recipe.full
        for name in sorted(_FIXED_OPTION_HINTS.keys() & options.keys()):
            raise OptionError(f"{name} is set by the recipe.\n{_FIXED_OPTION_HINTS[name]}")
        if source is None and "digits" not in recipe.preparation:
            raise OptionError(f"{recipe.name} needs `data`: {recipe.needs}\n{recipe.request}".rstrip())
        lengths = {"history": recipe.history, "horizon": recipe.horizon}
        experiment_options = _ExperimentOptions.parse(
            select_fields(_ExperimentOptions, options), lengths | size.lengths
        )
        size_overrides = {name: options[name] for name in recipe.full.sizes | recipe.small.sizes if name in options}
        read_options = select_fields(ReadOptions, options)
        sizes = DatasetSizes.parse(size.sizes | size_overrides)
        request = DatasetRequest(
            source,
            read_options,
            experiment_options.target,
            experiment_options.history,
            experiment_options.horizon,
            sizes,
        )
        consumed = {*_ExperimentOptions.model_fields, *size_overrides, *read_options}
        user_options = {name: value for name, value in options.items() if name not in consumed}
        plan = cls(
            recipe,
            small,
            experiment_options.seeds or size.seeds,
            _select_rows(recipe, experiment_options.models),
            request,
            user_options,
        )
        plan._validate_options()
        return plan

    def _validate_options(self) -> None:
        """Validate the options. Each applies to the rows that accept it, so it is unknown only if no row does."""
        valid = {name: None for row in self.recipe.rows.values() for name in self._list_accepted_options(row)}
        for name in self.user_options:
            if name not in valid:
                raise UnknownOptionError(name, valid, self.recipe.name)
        for name, row in self.rows.items():
            resolve_config(row.model, self.get_fit_options(name), is_resumable=True)

    @property
    def size(self) -> ExperimentSize:
        return self.recipe.small if self.is_small else self.recipe.full

    def prepare_data(self) -> ExperimentData:
        return _DATASET_BUILDERS[self.recipe.preparation](self.dataset_request)

    def get_seeds(self, name: str) -> range:
        """Return the seeds to run for the row `name`. Only networks get more than one."""
        return range(self.seed_count if get_model_spec(self.rows[name].model).is_network else 1)

    def get_fit_options(self, name: str) -> dict[str, Any]:
        """Return the fit options of the row `name`, except those that depend on the data or the seed."""
        task = {"history": self.dataset_request.history, "horizon": self.dataset_request.horizon, "calibration": False}
        options = task | self.get_recipe_options(name)
        if "epochs" in self.get_overrides(name):  # a small recipe's max_steps would otherwise take precedence
            options.pop("max_steps", None)
        return options | self.get_overrides(name)

    def get_overrides(self, name: str) -> dict[str, Any]:
        """Return the user's options that the row `name` accepts."""
        accepted = self._list_accepted_options(self.rows[name])
        return {option: value for option, value in self.user_options.items() if option in accepted}

    def get_recipe_options(self, name: str) -> dict[str, Any]:
        """Return the options that the recipe sets for the row `name`."""
        if (row := self.rows[name]).reference:
            return row.fit
        networks = self.size.networks if get_model_spec(row.model).is_network else {}
        return self.recipe.fit | networks | row.fit | (row.small if self.is_small else row.full)

    def _list_accepted_options(self, row: ModelVariant) -> list[str]:
        if row.reference:
            return []
        spec = get_model_spec(row.model)
        groups = list_model_settings_classes(spec, spec.baseline)
        names = ["climatology", *(name for group in groups for name in group.model_fields)]
        if spec.is_network:
            names += [name for name in SHARED_OPTIONS if name not in ("fresh", "init", "scheduler")]
        return names


def _select_rows(recipe: ExperimentConfig, models: Sequence[str]) -> dict[str, ModelVariant]:
    """Return the rows named in `models`, or all rows if it is empty. Persistence is always first."""
    rows = {PERSISTENCE: ModelVariant(model=PERSISTENCE, reference=True)} | recipe.rows
    requested = [name.lower() for item in models for name in parse_names(item)]
    for name in requested:
        if name not in rows:
            raise make_unknown_name_error(f"row of {recipe.name} called", name, rows)
    return {name: row for name, row in rows.items() if not requested or name in (PERSISTENCE, *requested)}
