"""Recovery of training: checkpoints on disk for interruptions, and weight snapshots in memory for divergence."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from math import inf
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fieldcast.core.context import FitContext
from fieldcast.forecasters.neural.config import TrainingConfig

SNAPSHOT_INTERVAL = 10
"""Steps between snapshots. Within the first interval, every step takes one."""

_DIVERGENCE_FACTOR = 4
"""A mean loss above this multiple of max(lowest mean loss, 1) indicates divergence."""

type CheckpointState = dict[str, Any]


@dataclass
class WeightSnapshot:
    """Recent weights to restore if training diverges.

    Finite weights may already be diverging, so a snapshot is verified only once the next steps have a bounded loss.
    """

    verified_weights: dict[str, Tensor] = field(default_factory=dict)
    verified_step: int = 0
    pending_weights: dict[str, Tensor] = field(default_factory=dict)
    pending_step: int = 0
    loss_sum: float = 0  # since `pending_step`
    min_mean_loss: float = inf  # over all intervals so far

    def record_loss(self, module: nn.Module, step: int, loss_sum: float) -> None:
        """Add `loss_sum`, the total loss since the last call, and take a snapshot if one is due."""
        self.loss_sum += loss_sum
        if step > SNAPSHOT_INTERVAL and step % SNAPSHOT_INTERVAL:
            return
        mean_loss = self.loss_sum / (step - self.pending_step)
        if mean_loss <= _DIVERGENCE_FACTOR * max(self.min_mean_loss, 1):
            self.verified_weights, self.verified_step = self.pending_weights, self.pending_step
        self.pending_weights = {name: value.clone() for name, value in module.state_dict().items()}
        self.pending_step, self.loss_sum, self.min_mean_loss = step, 0, min(self.min_mean_loss, mean_loss)


class TrainingCheckpoint:
    """Saves and loads training state, or does nothing if the context has no checkpoint.

    Only the main process accesses the directory, so machines need no shared disk.
    """

    def __init__(self, context: FitContext, module: nn.Module, config: TrainingConfig, batch_size: int) -> None:
        self.checkpoint, self.process_group = context.checkpoint, context.process_group
        # Settings that are determined by the preset, the machine or custom code rather than by the options.
        self.settings = config.model_dump() | {"batch_size": batch_size}
        self.settings |= {f"the shape of {name}": tuple(value.shape) for name, value in module.state_dict().items()}

    def load(self) -> CheckpointState | None:
        if self.checkpoint is None:
            return None
        saved = self.process_group.broadcast_result(partial(self.checkpoint.load, self.settings))
        if saved is None:
            return None
        return _convert_leaves(saved, np.ndarray | np.generic, torch.tensor)

    def save(self, state: CheckpointState, seconds: float, success_message: str = "") -> None:
        """Save `state`, and log `success_message` if it was written."""

        def write_checkpoint() -> None:
            assert self.checkpoint
            arrays = _convert_leaves(state, Tensor, lambda tensor: tensor.numpy(force=True))
            if self.checkpoint.save(arrays, self.settings, seconds) and success_message:
                logging.getLogger("fieldcast").warning("%s", success_message)

        if self.checkpoint:
            self.process_group.broadcast_result(write_checkpoint)


def _convert_leaves(value: Any, leaf_type: Any, convert: Callable[[Any], Any]) -> Any:
    """Apply `convert` to each value of type `leaf_type` in nested dicts."""
    if isinstance(value, dict):
        return {name: _convert_leaves(item, leaf_type, convert) for name, item in value.items()}
    return convert(value) if isinstance(value, leaf_type) else value
