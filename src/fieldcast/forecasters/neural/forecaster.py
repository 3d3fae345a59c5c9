"""The forecaster that trains and runs every neural network."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from fieldcast.core.capabilities import BaselinePredictions, NeuralModel, Probabilistic, Spread
from fieldcast.core.config import Settings
from fieldcast.core.context import FitContext
from fieldcast.core.errors import OptionError
from fieldcast.core.geometry import Geometry
from fieldcast.core.prediction import PredictionRequest, RawPrediction
from fieldcast.core.record import LazyArray, Record
from fieldcast.core.task import ForecastTask
from fieldcast.forecasters.neural.config import PhysicsLossConfig, TrainingConfig
from fieldcast.forecasters.neural.data_loader import EpochLoader, build_dataset
from fieldcast.forecasters.neural.devices import find_device, make_autocast, move_to_device, use_device, use_seed
from fieldcast.forecasters.neural.encoding import InputEncoder, build_edge_matrices
from fieldcast.forecasters.neural.memory_planner import BATCH_CELLS, MemoryPlan, plan_memory
from fieldcast.forecasters.neural.network_builder import NetworkBuilder
from fieldcast.forecasters.neural.network_wrapper import NetworkWrapper
from fieldcast.forecasters.neural.physics_loss import add_physics_terms
from fieldcast.forecasters.neural.trainer import Trainer
from fieldcast.forecasters.neural.training_report import TrainingReport
from fieldcast.forecasters.neural.transfer import PretrainedWeights
from fieldcast.nn.network import Batch, Shapes
from fieldcast.nn.objectives import (
    DistributionalObjective,
    GaussianObjective,
    MeanSquaredErrorObjective,
    Objective,
    QuantileObjective,
)
from fieldcast.spatial.matrix import SparseMatrix

_MIXED_PRECISION_MIN_PARAMETERS = 10**6
"""Smaller networks predict in float32, which costs them little and is reproducible across machines."""

_HEADS: dict[str, Callable[[np.ndarray], DistributionalObjective]] = {
    "quantile": QuantileObjective,
    "gaussian": GaussianObjective,
}


@dataclass(eq=False)
class NeuralForecaster(NeuralModel, Probabilistic):
    """Predicts the targets or, given baseline predictions, the residuals of that baseline."""

    stage_label = "neural"
    can_forecast: ClassVar[bool] = True

    name: str
    settings: Settings = field(metadata={"saved_as": dict})  # of the class that the architecture declares
    training_config: TrainingConfig
    encoding: InputEncoder = field(default=None)  # type: ignore[assignment]
    weights: dict[str, np.ndarray] = field(default_factory=dict)
    training_result: TrainingReport = field(default_factory=TrainingReport)
    graph: tuple[SparseMatrix, ...] | None = None  # one matrix per edge type, if the network uses a graph
    device: str = field(default="auto", metadata={"saved": False, "pickled": True})
    source: Any = field(default=None, repr=False, metadata={"saved": False, "pickled": True})  # a custom network
    pretrained_weights: PretrainedWeights | None = field(default=None, repr=False, metadata={"saved": False})
    physics: PhysicsLossConfig = field(default_factory=PhysicsLossConfig, repr=False, metadata={"saved": False})
    epoch_loader: EpochLoader | None = field(default=None, repr=False, metadata={"saved": False})  # until it is fitted
    _module: NetworkWrapper | None = field(default=None, repr=False, metadata={"saved": False})

    def fit(
        self, record: Record, task: ForecastTask, context: FitContext, baseline: BaselinePredictions | None = None
    ) -> None:
        if self.epoch_loader and baseline is not None:
            raise OptionError("A baseline forecasts `data`, and not the `fresh` clips.\nSet baseline=None.")
        config, origins = self.training_config, task.find_training_origins(record)
        self.encoding, self.graph = InputEncoder.fit(record, task, config, baseline), None
        if self.pretrained_weights:
            self.encoding = self.pretrained_weights.adapt_encoder(self.encoding, record, task)
        device = find_device(self.device)
        with use_seed(device, task.seed):
            module, memory_plan = self._build_untrained_module(
                self._compute_shapes(task.select_training_steps(record), origins[:1], baseline), len(origins), context
            )
            if config.zero_start or baseline is not None:
                for parameter in module.network.head.parameters():
                    torch.nn.init.zeros_(parameter)
            if self.pretrained_weights:
                self.pretrained_weights.apply(module)
            objective = add_physics_terms(self._build_objective(), self.physics, record, task, self.encoding, baseline)
            dataset = build_dataset(
                record,
                task,
                module,
                self._build_loader(module, baseline),
                memory_plan.batch_size,
                self._is_loading_deterministic,
                self.epoch_loader,
            )
            is_scheduled = config.schedule != "constant" or module.network.uses_progress
            result = Trainer(module, objective, dataset, config, task.seed, context, is_scheduled).run()
        module.load_state_dict(result.weights)
        self._module, self.epoch_loader = module.eval(), None
        self.weights = {name: value.numpy() for name, value in result.weights.items()}
        self.training_result = TrainingReport(
            parameter_count=sum(parameter.numel() for parameter in module.parameters()),
            step_count=result.steps,
            batch_size=memory_plan.batch_size,
            tile=memory_plan.tile,
            is_compiled=result.is_compiled,
            schedule_steps=result.schedule_steps if is_scheduled else config.schedule_steps,
            notes=module.network.notes + result.notes,
            best_step=result.best_step,
            stop_reason=result.stop_reason,
            has_baseline=baseline is not None,
            curve=np.array(result.curve).reshape(-1, 2),
        )

    def _build_untrained_module(
        self, shapes: Shapes, origin_count: int, context: FitContext
    ) -> tuple[NetworkWrapper, MemoryPlan]:
        """Choose the tile and batch sizes for the available memory, and return the module with that plan."""
        device = find_device(self.device)
        builder = self._create_builder(shapes)
        plan = plan_memory(builder, self.training_config, self.physics, device, origin_count, context)
        return builder.with_sizes(plan.tile).build_module(device), plan

    def _create_builder(self, shapes: Shapes) -> NetworkBuilder:
        return NetworkBuilder(
            self.name,
            self.settings,
            self.training_config,
            shapes,
            self._lead_scale,
            self.source,
            self.training_result.tile,
        )

    def _build_loader(
        self, module: NetworkWrapper, baseline: BaselinePredictions | None
    ) -> Callable[[Record, np.ndarray], tuple[Batch, Tensor]]:
        device = next(module.parameters()).device  # includes the index, since the current GPU is per thread
        return lambda record, origins: self._load_example(
            record, device, module.network.needs_observed_mask, origins, baseline
        )

    @property
    def _is_loading_deterministic(self) -> bool:
        """Whether loading a window uses none of torch's random numbers, so that it can be cached or prefetched."""
        return True

    def to_device(self, device: str) -> None:
        """Use `device` for subsequent predictions."""
        find_device(device)
        self.device, self._module = device, None

    def predict(self, record: Record, origins: np.ndarray, baseline: BaselinePredictions | None = None) -> np.ndarray:
        return self._predict_in_batches(record, origins, baseline, self._build_objective().predict)

    def predict_distribution(
        self,
        record: Record,
        origins: np.ndarray,
        request: PredictionRequest,
        baseline: BaselinePredictions | None = None,
    ) -> RawPrediction:
        """Predict quantiles from a distributional head, and ensemble members from Monte Carlo dropout.

        A head models marginal distributions only, so members sampled from it would be white noise. Its quantiles
        need no widening for dropout, because it was trained on errors made with dropout active.
        """
        objective, member_count = self._build_objective(), request.members if self.training_config.mc_dropout else 0

        def predict_and_stack(module: NetworkWrapper, batch: Batch) -> Tensor:
            if request.levels and isinstance(objective, DistributionalObjective):
                first = objective.predict_mean_and_offsets(module, batch, request.levels)
            else:
                first = objective.predict(module, batch)[None]
            samples = (
                objective.predict(partial(module, member_key=(request.seed, member)), batch)
                for member in range(member_count)
            )
            return torch.cat([first, *(sample - first[:1] for sample in samples)])

        stacked = self._predict_in_batches(record, origins, baseline, predict_and_stack)
        offsets, draws = np.split(stacked[1:], [len(stacked) - 1 - member_count])
        return RawPrediction(stacked[0], offsets if len(offsets) else None, draws if member_count else None)

    def _predict_in_batches(
        self,
        record: Record,
        origins: np.ndarray,
        baseline: BaselinePredictions | None,
        compute: Callable[[NetworkWrapper, Batch], Tensor],
    ) -> np.ndarray:
        """Apply `compute` to batches of `origins`, and return (..., origin, lead, target, location)."""
        device, module = find_device(self.device), self.get_module(record, origins, baseline)
        batch_size = max(1, 2 * BATCH_CELLS // record.geometry.size)
        with torch.inference_mode(), self._use_inference_precision(device):
            origin_batches = np.split(origins, range(batch_size, len(origins), batch_size))
            values = [
                compute(module, self.build_batch(record, device, origin_batch, baseline)).cpu()
                for origin_batch in origin_batches
            ]
        return torch.cat(values, -5).flatten(-2).numpy() * self.encoding.unit

    def get_module(self, record: Record, origins: np.ndarray, baseline: BaselinePredictions | None) -> NetworkWrapper:
        """Return the trained network on its device, building it from the stored weights on first use."""
        if self._module is None:
            builder = self._create_builder(self._compute_shapes(record, origins[:1], baseline))
            self._module = builder.load_module(self.weights, find_device(self.device))
        return self._module

    @contextmanager
    def _use_inference_precision(self, device: torch.device) -> Iterator[None]:
        """Set the floating-point precision for inference."""
        precision = (
            "auto"
            if self.n_parameters > _MIXED_PRECISION_MIN_PARAMETERS and self.training_config.precision != "float32"
            else "float32"
        )
        with use_device(device, precision), make_autocast(device, precision):
            yield

    def _build_objective(self) -> Objective:
        head = _HEADS.get(self.training_config.objective)
        return head(self._lead_scale) if head else MeanSquaredErrorObjective()

    @property
    def _lead_scale(self) -> np.ndarray:
        """The scale of the encoded targets, with shape (lead, target)."""
        return self.encoding.scale / self.encoding.unit.T

    def _compute_shapes(self, record: Record, origins: np.ndarray, baseline: BaselinePredictions | None) -> Shapes:
        encoding, geometry, objective = self.encoding, record.geometry, self._build_objective()
        inputs, known, static = (part.shape[-2] for part in encoding.encode_inputs(record, origins, baseline))
        return Shapes(
            encoding.history,
            encoding.horizon,
            inputs,
            objective.count_output_channels(record.n_targets),
            _get_grid_shape(geometry),
            known,
            static + self.training_config.location_channels,
            stations=not geometry.is_grid,
            corrects=baseline is not None,
            graph=partial(self._get_edge_matrices, record),
            wraps=geometry.periodic_axes if geometry.is_grid else (False, False),
            echoes=len(encoding.seasonal_lags),
            extras=objective.spread_channel_count * record.n_targets,
        )

    def _get_edge_matrices(self, record: Record) -> list[csr_array]:
        """Return one matrix per edge type, computed once in training: without coordinates they depend on the values."""
        if self.graph is None:
            self.graph = build_edge_matrices(record)
        return [matrix.csr for matrix in self.graph]

    def build_batch(
        self, record: Record, device: torch.device, origins: np.ndarray, baseline: BaselinePredictions | None
    ) -> Batch:
        history, known, static = (
            to_grid_tensor(part, record, device) for part in self.encoding.encode_inputs(record, origins, baseline)
        )
        return Batch(history, known, static, origins=origins)

    def _load_example(
        self,
        record: Record,
        device: torch.device,
        needs_observed_mask: bool,
        origins: np.ndarray,
        baseline: BaselinePredictions | None,
    ) -> tuple[Batch, Tensor]:
        """Return the input batch and the encoded targets for `origins`."""
        if baseline is not None:  # compute its forecasts once, for both the inputs and the targets
            baseline = replace(baseline, forecasts=LazyArray.from_rows(origins, baseline.forecasts[origins]))
        batch = self.build_batch(record, device, origins, baseline)
        if needs_observed_mask:
            past = record.read_history(origins, self.encoding.history)[:, :, : record.n_targets]
            batch = replace(batch, observed=to_grid_tensor(~np.isnan(past), record, device))
        return batch, to_grid_tensor(self.encoding.encode_targets(record, origins, baseline), record, device)

    @property
    def spread(self) -> Spread | None:
        config = self.training_config
        return Spread(is_epistemic_only=True) if config.objective != "point" or config.mc_dropout else None

    @property
    def context_length(self) -> int:
        return self.encoding.context_length

    @property
    def min_history(self) -> int:
        return self.encoding.context_length

    @property
    def forward_pass_count(self) -> int:
        return 1

    @property
    def n_parameters(self) -> int:
        return self.training_result.parameter_count

    @property
    def resolved_options(self) -> dict[str, object]:
        report = self.training_result
        resolved = {
            "batch_size": report.batch_size,
            "tile": report.tile,
            "max_steps": report.step_count,
            "schedule_steps": report.schedule_steps,
            "compile": report.is_compiled,
        }
        return self.settings.model_dump() | self.training_config.model_dump() | resolved

    @property
    def notes(self) -> tuple[str, ...]:
        report, config = self.training_result, self.training_config
        return report.notes + report.describe_stop_reason(config.learning_rate, config.validate_every or 1)

    def describe(self) -> str:
        tiles = f" on tiles of {side} cells a side" if (side := self.training_result.tile) else ""
        steps = f"step {self.training_result.best_step} of {self.training_result.step_count}"
        return f"{self.name}{tiles}, with the weights of {steps}"


def _get_grid_shape(geometry: Geometry) -> tuple[int, ...]:
    """Return the grid shape that the network sees. Stations and a single series form one column."""
    return geometry.shape if geometry.is_grid else (geometry.size, 1)


def to_grid_tensor(values: np.ndarray, record: Record, device: torch.device) -> Tensor:
    """Move `values` to `device`, and reshape the last axis from locations to (y, x)."""
    return move_to_device(torch.from_numpy(values), device).unflatten(-1, _get_grid_shape(record.geometry))
