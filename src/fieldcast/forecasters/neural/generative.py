"""The forecaster for diffusion and flow-matching networks."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fieldcast.core.capabilities import BaselinePredictions, Generative, Spread
from fieldcast.core.context import FitContext
from fieldcast.core.errors import OptionError, format_list
from fieldcast.core.options import SAMPLER_OPTIONS
from fieldcast.core.prediction import CALIBRATION_MEMBERS, PredictionRequest, RawPrediction
from fieldcast.core.record import Record
from fieldcast.core.task import ForecastTask
from fieldcast.core.time_axis import CLIP_STRIDE
from fieldcast.data.statistics import Statistics
from fieldcast.forecasters.neural.config import PhysicsLossConfig, TrainingConfig
from fieldcast.forecasters.neural.devices import find_device, use_seed
from fieldcast.forecasters.neural.encoding import InputEncoder
from fieldcast.forecasters.neural.forecaster import NeuralForecaster
from fieldcast.forecasters.neural.training_report import TrainingReport
from fieldcast.nn.denoising import (
    CONDITIONING_CHANNELS,
    SAMPLING_BATCH_CELLS,
    DenoisingObjective,
    FlowMatching,
    SampleSpec,
)
from fieldcast.nn.network import Batch, Shapes
from fieldcast.nn.networks.generative.denoiser import GenerativeSettings

_MAX_RESERVED_FRACTION = 0.75
"""Fraction of the remaining time. If evaluation takes longer, the budget is exceeded so that training runs."""


@dataclass(eq=False)
class GenerativeForecaster(NeuralForecaster, Generative):
    """Samples trajectories of the targets or, given baseline predictions, of that baseline's residuals."""

    stage_label = "generative"

    settings: GenerativeSettings = field(metadata={"saved_as": dict})
    unobserved_mask: np.ndarray = field(default_factory=lambda: np.empty((0, 0), bool))  # (target, location)

    def fit(
        self, record: Record, task: ForecastTask, context: FitContext, baseline: BaselinePredictions | None = None
    ) -> None:
        self._validate_options()
        statistics = Statistics.from_record(task.select_training_steps(record).get_untransformed(), context.executor)
        self.unobserved_mask = statistics.counts[: record.n_targets] == 0
        if np.isfinite(context.deadline):
            reserved = min(
                self._estimate_evaluation_seconds(record, task, context, baseline),
                _MAX_RESERVED_FRACTION * context.remaining_seconds,
            )
            context = replace(context, deadline=context.deadline - reserved)
        super().fit(record, task, context, baseline)

    def _validate_options(self) -> None:
        config, default_config = self.training_config, TrainingConfig()
        for name in ("objective", "mc_dropout"):
            if getattr(config, name) != getattr(default_config, name):
                raise OptionError(
                    f"{name}={getattr(config, name)!r} is not allowed: {self.name} defines its own loss and members.\n"
                    f"Remove `{name}`."
                )
        if physics_options := [name for name, value in self.physics if value != getattr(PhysicsLossConfig(), name)]:
            raise OptionError(
                f"A physics loss requires a network that outputs a forecast, but {self.name} estimates noise.\n"
                f"Remove {format_list(physics_options)}, or choose another network."
            )

    def _estimate_evaluation_seconds(
        self, record: Record, task: ForecastTask, context: FitContext, baseline: BaselinePredictions | None
    ) -> float:
        """Estimate the time for residual weighting and calibration after training, by timing an untrained copy."""
        origins, device = task.sample_validation_origins(record, self.forward_pass_count), find_device(self.device)
        if not len(origins):
            return 0
        untrained = replace(self, encoding=InputEncoder.fit(record, task, self.training_config, baseline))
        objective = replace(untrained._build_objective(), process=FlowMatching(sampler="euler", sampling_steps=1))
        with use_seed(device, task.seed):
            shapes = untrained._compute_shapes(record, origins[:1], baseline)
            module, _ = untrained._build_untrained_module(shapes, len(task.find_training_origins(record)), context)
            module.eval()
            untrained.training_result = TrainingReport(sum(parameter.numel() for parameter in module.parameters()))
            origin_batch = next(self._iter_origin_batches(record, origins))
            batch, seconds = untrained.build_batch(record, device, origin_batch, baseline), []
            for _ in range(2):  # the first pass includes setup time
                start_time = monotonic()
                with torch.inference_mode(), untrained._use_inference_precision(device):
                    objective.predict(module, batch).cpu()
                seconds.append(monotonic() - start_time)
        forecast_count = 1 + (baseline is not None) + CALIBRATION_MEMBERS / objective.member_count
        return min(seconds) / len(origin_batch) * len(origins) * self.settings.forward_pass_count * forecast_count

    def with_sampling_options(self, options: Mapping[str, Any]) -> Self:
        if unknown_names := [name for name in options if name not in SAMPLER_OPTIONS]:
            raise OptionError(
                f"{format_list(unknown_names)} cannot be changed after training.\n"
                f"Choose from: {format_list(SAMPLER_OPTIONS)}."
            )
        current_values = dict(self.settings)
        if options.get("sampler", current_values["sampler"]) != current_values["sampler"]:
            del current_values["sampling_steps"]  # they were chosen for the other sampler
        return replace(self, settings=self.settings.parse(current_values | dict(options)))

    def predict(self, record: Record, origins: np.ndarray, baseline: BaselinePredictions | None = None) -> np.ndarray:
        return self.predict_distribution(record, origins, PredictionRequest(), baseline).forecast

    def predict_distribution(
        self,
        record: Record,
        origins: np.ndarray,
        request: PredictionRequest,
        baseline: BaselinePredictions | None = None,
    ) -> RawPrediction:
        """Compute the forecast and quantiles from a fixed-noise ensemble, and members from new independent samples.

        In imputation, requested members replace the fixed ensemble, so that one member costs only one sample.
        """
        if request.is_imputation and not self.settings.fill_share:
            raise OptionError(
                f"This {self.name} model was fitted with fill_share=0, so it cannot impute missing values.\n"
                "Fit it again without that option."
            )
        if request.is_imputation and request.members:
            return RawPrediction.from_members(
                self._generate_members(record, origins, request, baseline, fixed=False), request
            )
        prediction = RawPrediction.from_members(
            self._generate_members(record, origins, request, baseline, fixed=True), replace(request, members=0)
        )
        if not request.members:
            return prediction
        return replace(
            prediction,
            draws=self._generate_members(record, origins, request, baseline, fixed=False) - prediction.forecast,
        )

    def _generate_members(
        self,
        record: Record,
        origins: np.ndarray,
        request: PredictionRequest,
        baseline: BaselinePredictions | None,
        *,
        fixed: bool,
    ) -> np.ndarray:
        """Return samples of shape (member, origin, lead, target, location), from fixed noise if `fixed`."""
        device, objective = find_device(self.device), self._build_objective()
        module, parts = self.get_module(record, origins, baseline), []
        with torch.inference_mode(), self._use_inference_precision(device):
            for origin_batch in self._iter_origin_batches(record, origins):
                batch = self.build_batch(record, device, origin_batch, baseline)
                conditioning = (
                    self._encode_conditioning(record, batch, origin_batch, baseline) if request.is_imputation else None
                )
                if fixed:
                    fields = objective.generate_fixed_ensemble(module, batch, conditioning)
                else:
                    fields = objective.generate(
                        module, batch, _build_sample_specs(origin_batch, request), conditioning
                    ).unflatten(0, (request.members, -1))
                parts.append(fields.cpu())
        return torch.cat(parts, 1).flatten(4).numpy() * self.encoding.unit

    def _iter_origin_batches(self, record: Record, origins: np.ndarray) -> Iterator[np.ndarray]:
        size = max(1, SAMPLING_BATCH_CELLS // (record.geometry.size * self.settings.draws))
        return (origins[start : start + size] for start in range(0, len(origins), size))

    def _encode_conditioning(
        self, record: Record, batch: Batch, origins: np.ndarray, baseline: BaselinePredictions | None
    ) -> Tensor:
        target = torch.from_numpy(self.encoding.encode_targets(record, origins, baseline))
        return target.to(batch.known).unflatten(-1, batch.known.shape[-2:])

    def _build_objective(self) -> DenoisingObjective:
        device = find_device(self.device)
        scale = torch.tensor(self._lead_scale, device=device)[:, :, None, None]
        unobserved_mask = torch.tensor(self.unobserved_mask, device=device)
        return DenoisingObjective(self.settings, scale, unobserved_mask, self.settings.draws, self.settings.fill_share)

    def _compute_shapes(self, record: Record, origins: np.ndarray, baseline: BaselinePredictions | None) -> Shapes:
        shapes = super()._compute_shapes(record, origins, baseline)
        return replace(shapes, known=shapes.known + CONDITIONING_CHANNELS * record.n_targets)

    @property
    def spread(self) -> Spread:
        return Spread(sample_size=self.settings.draws)

    @property
    def forward_pass_count(self) -> int:
        return self.settings.draws * self.settings.forward_pass_count

    def describe(self) -> str:
        sampling = (
            f"{self.settings.draws} members, each from {self.settings.forward_pass_count} "
            f"{self.settings.sampler} passes"
        )
        return f"{super().describe()}; the mean of {sampling}"


def _build_sample_specs(origins: np.ndarray, request: PredictionRequest) -> list[SampleSpec]:
    """Return a spec per member and origin. Noise depends on the seed, member and step, but not on the clip index."""
    steps = (origins % CLIP_STRIDE).tolist()
    return [
        SampleSpec(row, (1, request.seed, member, step))
        for member in range(request.members)
        for row, step in enumerate(steps)
    ]
