"""Masked-autoencoder pretraining of a network that is later fine-tuned to forecast.

The network reconstructs the last `horizon` steps of the history, and only masked, observed values enter the loss.
Masked values are flagged and imputed like missing ones. The baseline channels hold the forecast and errors of
persistence on the visible values, and seasonal lags and known inputs are zero, so no channel leaks a masked value.
"""

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from fieldcast.core.capabilities import BaselinePredictions
from fieldcast.core.context import FitContext
from fieldcast.core.record import LazyArray, Record, VariableRoles
from fieldcast.core.task import ForecastTask
from fieldcast.forecasters.neural.config import MaskingConfig
from fieldcast.forecasters.neural.forecaster import NeuralForecaster, to_grid_tensor
from fieldcast.nn.network import Batch, Shapes
from fieldcast.nn.objectives import Objective, ReconstructionObjective


@dataclass(eq=False)
class MaskedAutoencoder(NeuralForecaster):
    """Has the channels and layers of the future forecaster. Its leads reconstruct the last steps of the history.

    A real baseline's residuals and forecast would leak the masked values. Those channels hold the residuals and
    forecast of persistence on the visible values instead, so that the weights that read them are trained too.
    """

    stage_label = "pretrained"
    can_forecast = False

    masking: MaskingConfig = field(default_factory=MaskingConfig)
    has_baseline: bool = True  # whether the forecaster will correct a baseline
    _task: ForecastTask = field(default=ForecastTask(0, 0), repr=False, metadata={"saved": False})

    def fit(
        self, record: Record, task: ForecastTask, context: FitContext, baseline: BaselinePredictions | None = None
    ) -> None:
        self._task = task
        if self.has_baseline:
            baseline = _make_zero_baseline(record, task.horizon)
        super().fit(record, task, context, baseline)

    @property
    def _is_loading_deterministic(self) -> bool:
        return False

    def _build_objective(self) -> Objective:
        return ReconstructionObjective()

    def _compute_shapes(self, record: Record, origins: np.ndarray, baseline: BaselinePredictions | None) -> Shapes:
        """Give every variable a missing-value mask channel, since masked values are presented as missing."""
        self.encoding = replace(self.encoding, masked_variables=np.arange(record.frame_shape[0]))
        return super()._compute_shapes(record, origins, baseline)

    def _load_example(
        self,
        record: Record,
        device: torch.device,
        needs_observed_mask: bool,
        origins: np.ndarray,
        baseline: BaselinePredictions | None,
    ) -> tuple[Batch, Tensor]:
        history, horizon, target_count = self.encoding.history, self.encoding.horizon, record.n_targets
        past = record.read_history(origins, history)
        mask = np.stack([self._sample_mask(record, origin) for origin in origins])[:, :, None]
        target = np.full((len(origins), horizon, target_count, record.geometry.size), np.nan, np.float32)
        target[:, :history] = np.where(mask, past[:, :, :target_count], np.nan)[:, -horizon:]
        frames = to_grid_tensor(
            self.encoding.encode_frames(np.where(mask, np.nan, past), record.geometry), record, device
        )
        unmasked_batch = self.build_batch(record, device, origins, baseline)
        known = torch.zeros_like(unmasked_batch.known)  # seasonal lags could leak the masked history
        if self.has_baseline:
            visible = frames[:, :, :target_count]
            known[:, :, -target_count:] = visible[:, -1:]
            frames = torch.cat([frames, visible.diff(dim=1, prepend=visible[:, :1])], 2)
        return replace(unmasked_batch, history=frames, known=known), to_grid_tensor(target, record, device)

    def _sample_mask(self, record: Record, origin: int) -> np.ndarray:
        """Return a mask that is random in training, and fixed per origin in validation for comparable losses."""
        start = self._task.validation_start
        mask_key = origin if start is not None and origin >= start else int(torch.randint(2**62, ()))
        rng = np.random.default_rng([self._task.seed, mask_key])
        return self.masking.sample_mask(self.encoding.history, record.geometry, rng)

    @property
    def resolved_options(self) -> dict[str, object]:
        return super().resolved_options | self.masking.model_dump()

    def describe(self) -> str:
        return f"{super().describe()}, pretrained with {self.masking.mask_ratio:.0%} of the values hidden"


def _make_zero_baseline(record: Record, horizon: int) -> BaselinePredictions:
    """Return all-zero baseline predictions, which reserve the baseline's input channels."""

    def make_zeros(*shape: int) -> LazyArray:
        return LazyArray(lambda rows: np.zeros((len(rows), *shape, record.n_targets, record.geometry.size), np.float32))

    return BaselinePredictions(
        make_zeros(horizon), replace(record, values=make_zeros(), roles=VariableRoles(record.roles.targets))
    )
