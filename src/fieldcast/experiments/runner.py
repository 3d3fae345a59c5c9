"""Execution of the individual runs of an experiment, with resumable results."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from time import process_time
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from pydantic import BaseModel

from fieldcast.evaluation.options import ScoreOptions
from fieldcast.experiments.datasets import TrainTestSplit
from fieldcast.experiments.plan import ExperimentPlan
from fieldcast.forecasters.pipeline import get_networks
from fieldcast.forecasters.registry import get_model_spec
from fieldcast.inference.model import FittedModel
from fieldcast.io.read import read
from fieldcast.model_selection.scoring import drop_empty_steps, score_new_data, score_rollout, select_required_steps
from fieldcast.runtime.fingerprint import RunFingerprint
from fieldcast.runtime.process_group import is_main_process
from fieldcast.runtime.run_store import RunStore
from fieldcast.training.config import resolve_config
from fieldcast.training.data import load_training_data
from fieldcast.training.fingerprint import fingerprint_config, fingerprint_datasets
from fieldcast.training.resume import fit_resumably


class TrainingSummary(BaseModel):
    """How a network was actually trained, which depends on memory, hardware and early stopping."""

    steps: int
    batch_size: int
    tile: int | None
    device: str
    precision: str
    diverged: bool


class RunResult(BaseModel):
    """The scores and metadata of one run, as cached in the checkpoint directory."""

    row: str
    case: str
    seed: int
    scores: dict[str, dict[str, float | None]]  # by table and metric
    parameters: int
    training: TrainingSummary | None
    notes: tuple[str, ...]
    cpu_seconds: float  # of the call that finished it


@dataclass(frozen=True)
class ExperimentRun:
    """One row of an experiment, fitted with one seed on one split."""

    plan: ExperimentPlan
    row: str
    split: TrainTestSplit
    seed: int
    checkpoint: Path | None  # the recipe's subdirectory of the checkpoint

    def __str__(self) -> str:
        return f"{self.row}, {self.split.name}, seed {self.seed}"

    def load_cached_result(self) -> RunResult | None:
        """Return the result that an earlier call saved, or None. Raise `OptionError` if its data or options differ."""
        return None if self._store is None else self._store.load()

    def run(self) -> RunResult:
        """Fit and score the model, and save the result if there is a checkpoint directory."""
        start_time, model = process_time(), self._fit()
        result = RunResult(
            row=self.row,
            case=self.split.name,
            seed=self.seed,
            scores=dict(self._compute_scores(model)),
            parameters=model.n_parameters,
            training=_summarize_training(model) if self._is_network else None,
            notes=model.notes,
            cpu_seconds=process_time() - start_time,
        )
        if self._store is not None and is_main_process():
            self._store.save(result)
        return result

    def _fit(self) -> FittedModel:
        options: dict[str, Any] = self.plan.get_fit_options(self.row) | {
            "target": list(self.split.train.data_vars),
            "seed": self.seed,
        }
        if self._is_network:
            directory = self.checkpoint and self.checkpoint / self._label
            options |= {
                "validation": self.split.validation_fraction,
                "fresh": self.split.generate_epoch,
                "checkpoint": directory,
            }
        config = resolve_config(self.plan.rows[self.row].model, options, is_resumable=True)
        context = config.create_context()
        data = load_training_data(self.split.train, config)
        return fit_resumably(config, data, data.record, context)

    def _compute_scores(self, model: FittedModel) -> Iterator[tuple[str, dict[str, float | None]]]:
        """Yield the name and metrics of each table: one per test set, or one per variable if there are several."""
        recipe = self.plan.recipe
        for name, test in self.split.tests.items():
            scores = _score_test_set(model, test, ScoreOptions.parse(recipe.scoring))
            for target, row in scores[list(recipe.metrics)].iterrows():
                values = {str(metric): float(value) if np.isfinite(value) else None for metric, value in row.items()}
                yield (name if len(scores) == 1 else str(target)), values

    @property
    def _is_network(self) -> bool:
        return get_model_spec(self.plan.rows[self.row].model).is_network

    @property
    def _label(self) -> str:
        return f"{self.row}-{self.split.name}-{self.seed}"

    @cached_property
    def _store(self) -> RunStore[RunResult] | None:
        """The file that holds this run's result, or None if there is no checkpoint directory."""
        if self.checkpoint is None:
            return None
        config = resolve_config(self.plan.rows[self.row].model, self.plan.get_fit_options(self.row))
        data = fingerprint_datasets([self.split.train, *self.split.tests.values()])
        sizes = self.plan.dataset_request.sizes.model_dump()
        fingerprint = RunFingerprint.from_values(data | sizes | fingerprint_config(config))
        return RunStore(self.checkpoint / f"{self._label}.json", "result file", RunResult, fingerprint)


def _score_test_set(model: FittedModel, test: xr.Dataset, score_config: ScoreOptions) -> pd.DataFrame:
    """Return the scores of `model` by target. Each clip is forecast once, from its first `history` steps to its end."""
    record = model.schema.to_record(read(test, **model.read_options))
    record = drop_empty_steps(select_required_steps(model, record, score_config), executor=None)
    if "sample" in test.dims:
        scores = score_rollout(model, record, score_config, lead_count=test.sizes["time"] - model.history)
    else:
        scores = score_new_data(model, record, score_config)
    return pd.DataFrame(scores.overall.xs(model.name, level="model"))


def _summarize_training(model: FittedModel) -> TrainingSummary:
    from fieldcast.forecasters.neural.devices import find_device
    from fieldcast.nn.ops.precision import has_bfloat16

    networks = get_networks(model.forecaster)
    device, report = find_device(networks[0].device), networks[0].training_result
    precision = networks[0].training_config.precision
    default_precision = "bfloat16" if has_bfloat16(device) else "float32"
    return TrainingSummary(
        steps=report.step_count,
        batch_size=report.batch_size,
        tile=report.tile,
        device=device.type,
        precision=default_precision if precision == "auto" else precision,
        diverged=any(network.training_result.stop_reason == "diverged" for network in networks),
    )
