"""The hyperparameter search of `tune`, its holdout evaluation and its result."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any

import numpy as np
import pandas as pd
from pydantic import Field

from fieldcast.core.config import Settings
from fieldcast.core.context import ProgressCallback
from fieldcast.core.errors import DataError, FileError, OptionError, format_failure, format_list, summarize_exception
from fieldcast.core.forecaster import Forecaster
from fieldcast.core.optional import import_optional
from fieldcast.core.record import Record
from fieldcast.evaluation.cross_validation import cross_validate
from fieldcast.evaluation.options import ScoreOptions
from fieldcast.evaluation.scores import Scores
from fieldcast.evaluation.significance import SIGNIFICANCE_LEVEL
from fieldcast.evaluation.splitters import Fold, HoldoutFraction, TemporalSplitter
from fieldcast.inference.model import FittedModel
from fieldcast.io.paths import InputPaths, validate_no_overlap
from fieldcast.model_selection.scoring import score_holdout
from fieldcast.model_selection.search_space import Range, SearchSpace, build_default_space, parse_space
from fieldcast.model_selection.study import Study, TuningTrial
from fieldcast.runtime.atomic_write import PathLike, write_atomically
from fieldcast.runtime.fingerprint import RunFingerprint
from fieldcast.training.config import FitConfig
from fieldcast.training.data import TrainingData
from fieldcast.training.fingerprint import fingerprint_config, fingerprint_record
from fieldcast.training.runner import fit_model, split_holdout

_DEFAULT_TRIAL = 0
"""The number of the trial that uses the default options."""


@dataclass(frozen=True, eq=False, repr=False)
class Tuning:
    """The result of `tune`.

    Attributes
    ----------
    trials
        Each trial's `rmse`, `seconds`, any `failure`, and searched options. Trial 0 uses the defaults.
    winner
        The number of the trial with the lowest RMSE.
    best
        The model, the winner's options and the fixed options, so that `fit(data, **best)` repeats it.
    holdout
        The scores of `tuned` and `defaults` on steps that no trial used, as `Scores.skill` returns them.
    space
        The choices or the range of each searched option.
    notes
        The outcome of the search, and whether the gain is statistically significant.
    """

    trials: pd.DataFrame
    winner: int
    best: dict[str, Any]
    holdout: pd.DataFrame | None
    space: SearchSpace
    notes: tuple[str, ...]
    input_paths: InputPaths = ()

    def save(self, path: PathLike) -> None:
        """Write `best` as a TOML file for `--config`."""
        validate_no_overlap(path, self)
        text = to_toml(self.best, path)
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(text, "utf-8")

    def __repr__(self) -> str:
        selected = format_list(f"{name}={self.best[name]!r}" for name in self.space) if self.winner else "the defaults"
        return "\n".join([f"<fieldcast tuning: the best of {len(self.trials)} trials has {selected}>", *self.notes])


def to_toml(options: Mapping[str, Any], path: PathLike) -> str:
    """Serialize `options` as TOML. None becomes "none", which `--config` accepts. `path` appears in errors."""

    def to_toml_value(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [to_toml_value(item) for item in value]
        if isinstance(value, np.ndarray | np.generic):
            return value.tolist()
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        return "none" if value is None else value

    try:
        return import_optional("tomli_w", "tune", f"Writing {path}").dumps(
            {name: to_toml_value(item) for name, item in options.items()}
        )
    except TypeError as error:
        raise FileError(
            f"Cannot write {path}: an option is an object, which TOML cannot hold ({summarize_exception(error)}).\n"
            "Give it as a path, or use the result's `best` in Python."
        ) from error


class SearchConfig(Settings):
    """The validated trial count, time budgets and split fractions of a search."""

    trials: int = Field(ge=1, le=10_000)
    time_budget: float | None = Field(gt=0)
    trial_budget: float | None = Field(gt=0)
    selection: HoldoutFraction = Field(gt=0)
    holdout: HoldoutFraction


@dataclass(frozen=True)
class HyperparameterSearch:
    """Runs trials on the steps before the holdout, and scores the best trial on the holdout."""

    fit_config: FitConfig
    data: TrainingData
    config: SearchConfig
    space: SearchSpace
    selection: Fold  # of the steps before the holdout; trials are scored on it
    holdout: Fold | None

    @classmethod
    def from_data(
        cls, fit_config: FitConfig, data: TrainingData, space: Any, config: SearchConfig
    ) -> "HyperparameterSearch":
        """Split the record, resolve `space`, and check that each split has origins to score."""
        if fit_config.spec.selects_models:
            raise OptionError(
                "auto, the default model, selects its own options, so there is nothing to tune.\n"
                "Name another as `model`, such as gradient-boosting."
            )
        holdout = split_holdout(fit_config, data, data.record, config.holdout) if config.holdout else None
        selection = split_holdout(fit_config, data, holdout.training if holdout else data.record, config.selection)
        if space is None:
            space = build_default_space(fit_config, data, selection.training)
        else:
            space = parse_space(space, fit_config)
        if not space:
            raise OptionError(
                f"{fit_config.spec.name} has no option left to search.\nGive a `space`, or fix fewer options."
            )
        splitter = data.build_splitter(fit_config.task)
        history = _find_common_history(splitter, selection.training, space)
        selection = splitter.require_history(selection, history)
        return cls(fit_config, data, config, space, selection, holdout and splitter.require_history(holdout, history))

    @property
    def model(self) -> Any:
        """The `model` argument of `fit`. It is compared with None, as `bool` raises for an unfitted forest."""
        spec = self.fit_config.spec
        return spec.name if spec.source is None else spec.source

    @property
    def trial_budget(self) -> float | None:
        """The seconds per fit of a network, or None for other models."""
        config = self.config
        equal_budget = config.time_budget and float(f"{config.time_budget / (config.trials + 2):.3g}")
        return (config.trial_budget or equal_budget) if self.fit_config.spec.is_network else None

    @property
    def fingerprint(self) -> RunFingerprint:
        """The values that must match to resume a study."""
        search = {"model": self.model, "space": self.space, **self.config.model_dump(exclude={"trials", "time_budget"})}
        fit = fingerprint_record(self.data.record) | fingerprint_config(self.fit_config)
        return RunFingerprint.from_values(fit | search)

    def run(self, study: Study, deadline: float, progress: ProgressCallback) -> list[str]:
        """Add trials to `study` up to the configured total. Return a note if the search stops early."""
        trials, total = study.trials, self.config.trials
        while len(trials) < total:
            fit_count = 3 if self.config.holdout else 1  # this trial, then the winner and the defaults
            if trials and monotonic() + fit_count * np.median([trial.seconds for trial in trials]) > deadline:
                hint = "" if study.store is None else " The same command continues the study."
                return [f"time_budget ended the search after {len(trials)} of {total} trials.{hint}"]
            progress(len(trials) / (total + 2), f"trial {len(trials) + 1} of {total}")
            if (draws := study.suggest(self.fit_config.task.seed, self.fit_config.with_options)) is None:
                return [f"The search ended after {len(trials)} trials: it found no untried options in its space."]
            study.add(self._run_trial(TuningTrial(draws=draws, rmse=None, seconds=0), study.trial_budget))
        return []

    def _run_trial(self, trial: TuningTrial, budget: float | None) -> TuningTrial:
        start_time = monotonic()
        try:
            fit = partial(self._fit_model, trial.to_options(self.space), budget)
            (result,) = cross_validate(fit, self._score_model, [self.selection])
            trial.rmse = _compute_objective(result.score)
        except Exception as error:  # a custom model can raise any exception
            trial.failure = format_failure(error)
        trial.seconds = monotonic() - start_time
        return trial

    def _fit_model(self, options: Mapping[str, Any], budget: float | None, training: Record) -> FittedModel:
        config = self.fit_config.with_options(
            {**options, "time_budget": budget, "calibration": False, "progress": False}
        )
        return fit_model(config, self.data, training, config.create_context())

    def _score_model(
        self, model: FittedModel, fold: Fold, reference_models: Mapping[str, Forecaster] | None = None
    ) -> Scores:
        splitter = self.data.build_splitter(self.fit_config.task)
        return score_holdout(model, fold, splitter, ScoreOptions(), reference_models)

    def build_result(
        self, study: Study, fixed: Mapping[str, Any], notes: list[str], progress: ProgressCallback
    ) -> Tuning:
        trials, budget = study.trials, study.trial_budget
        rows = [{"rmse": trial.rmse, "seconds": trial.seconds, "failure": trial.failure} for trial in trials]
        searched = pd.DataFrame(
            [trial.to_options(self.space) for trial in trials], columns=list(self.space), dtype=object
        )
        table = pd.DataFrame(rows).astype({"rmse": float}).join(searched).rename_axis("trial")
        if (failed := table["rmse"].isna()).all():
            raise DataError(f"Every trial failed.\nThe first: {trials[0].failure}")
        if failed.any():
            first_failed = int(np.argmax(failed))
            notes.append(
                f"{failed.sum()} of {len(trials)} trials failed. Trial {first_failed}: {trials[first_failed].failure}"
            )
        winner, holdout = int(np.nanargmin(table["rmse"])), None
        selected_options = trials[winner].to_options(self.space)
        notes.append(_describe_best_trial(table["rmse"], winner))
        if self.holdout:
            progress(len(trials) / (len(trials) + 2), "scoring the holdout")
            holdout, findings = self._score_holdout(self.holdout, selected_options, not failed[_DEFAULT_TRIAL], budget)
            notes += findings
        best = {"model": self.model, **fixed, **selected_options, **({"time_budget": budget} if budget else {})}
        return Tuning(table, winner, best, holdout, self.space, tuple(notes))

    def _score_holdout(
        self, holdout: Fold, selected_options: Mapping[str, Any], should_score_defaults: bool, budget: float | None
    ) -> tuple[pd.DataFrame, list[str]]:
        """Refit the selected and the default options on all steps before the holdout, and score them on it."""
        variants = {"tuned": selected_options} if selected_options else {}
        if should_score_defaults:
            variants["defaults"] = {}

        def fit_variants(training: Record) -> dict[str, FittedModel]:
            return {label: self._fit_model(options, budget, training) for label, options in variants.items()}

        def score_variants(models: dict[str, FittedModel], fold: Fold) -> Scores:
            forecasters = {label: model.forecaster for label, model in models.items()}
            return self._score_model(models["tuned" if selected_options else "defaults"], fold, forecasters)

        (result,) = cross_validate(fit_variants, score_variants, [holdout])
        skill = result.score.skill("defaults" if should_score_defaults else "tuned")
        skill = skill[skill.index.isin(list(variants), "model")]
        if len(variants) == 1:
            return skill[["rmse"]], []
        tuned = skill.xs("tuned", level="model")
        return skill, [
            _describe_holdout_skill(str(target), row["skill"], row["p_value"]) for target, row in tuned.iterrows()
        ]


def _find_common_history(splitter: TemporalSplitter, training: Record, space: SearchSpace) -> int:
    """Return the history that the test origins need for all trials to be scored on the same ones."""
    histories = space.get("history", ())
    if isinstance(histories, Range):
        histories = (min(int(histories.high), splitter.compute_max_history(training)),)
    return splitter.find_common_history(training, histories)


def _describe_holdout_skill(target: str, skill: float, p_value: float) -> str:
    if np.isnan(p_value):
        significance = "but the holdout is too short for a significance test"
    elif p_value < SIGNIFICANCE_LEVEL:
        significance = "which is statistically significant"
    else:
        significance = "which is not statistically significant"
    advice = " Keep the defaults." if skill < 0 and p_value < SIGNIFICANCE_LEVEL else ""
    return (
        f"On the holdout, the tuned RMSE of {target} is {abs(skill):.1%} {'above' if skill < 0 else 'below'} that of "
        f"the defaults, {significance}.{advice}"
    )


def _compute_objective(scores: Scores) -> float:
    """Return the geometric mean of the targets' RMSEs, whose ranking is independent of their units."""
    rmse = scores.overall["rmse"].xs(scores.model, level="model").to_numpy()
    if not np.isfinite(rmse).all():
        raise DataError("Its forecasts or their scores are missing or infinite.")
    return float(np.exp(np.log(rmse.clip(min=1e-30)).mean()))


def _describe_best_trial(rmse: pd.Series, winner: int) -> str:
    if winner == _DEFAULT_TRIAL:
        return "No trial beat the defaults."
    if np.isnan(rmse[_DEFAULT_TRIAL]):
        return f"Trial {winner} won. Its RMSE is optimistic, since it was selected by that RMSE."
    reduction = 1 - rmse[winner] / rmse[_DEFAULT_TRIAL]
    return (
        f"Trial {winner} won, with an RMSE {reduction:.1%} below that of the defaults. That is "
        "optimistic, since it was selected on those steps."
    )
