"""The state that a training step updates, and the optional compilation of its forward pass."""

from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from fieldcast.core.context import ProcessGroup
from fieldcast.core.errors import FieldcastError, summarize_exception
from fieldcast.forecasters.neural.config import TrainingConfig
from fieldcast.forecasters.neural.devices import make_autocast
from fieldcast.nn.network import Batch, Prediction
from fieldcast.nn.objectives import ForwardFunction, Objective

_COMPILE_MIN_STEPS = 5000
_COMPILE_MIN_SECONDS = 600
"""Compiling takes a minute or a few, and saves some tens of milliseconds a step."""

COMPILE_WARMUP_PASSES = 3
"""The first pass compiles, the second records the CUDA graphs, and the third replays them."""


def should_compile(config: TrainingConfig, device: torch.device, min_steps: int, seconds: float) -> bool:
    """Return whether to compile a run of at least `min_steps` steps with a budget of `seconds`. Nothing is timed.

    On a CPU the custom kernels are as fast. Monte Carlo dropout samples on the host, which a CUDA graph cannot replay.
    """
    if config.compile != "auto":
        return config.compile
    is_long_run = min_steps >= _COMPILE_MIN_STEPS and seconds >= _COMPILE_MIN_SECONDS
    return is_long_run and device.type == "cuda" and not config.mc_dropout


class CompiledForward:
    """A compiled training forward pass. It receives no changing Python value, which would trigger recompilation."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        # Graphs are cached per code object, which all networks share, and torch limits recompilations of each.
        torch.compiler.reset()
        mode = "reduce-overhead" if device.type == "cuda" else None
        self._forward = torch.compile(module, mode=mode, dynamic=False)
        self._progress = torch.zeros((), device=device)

    def __call__(self, batch: Batch) -> Prediction:
        torch.compiler.cudagraph_mark_step_begin()
        return self._forward(replace(batch, progress=self._progress.fill_(batch.progress), origins=None))


class TrainState:
    """A network with its optimizer and moving-average weights. A step never synchronizes the host with the device."""

    def __init__(self, module: nn.Module, objective: Objective, config: TrainingConfig) -> None:
        self.objective, self.config, self.device = objective, config, next(module.parameters()).device
        self.module, self._frozen_norms = module, _find_frozen_norms(module)
        self.evaluation_module = deepcopy(module) if config.averaging else module  # is validated and saved
        self._forward: ForwardFunction = module
        self._ema_tensors = _get_float_tensors(self.evaluation_module), _get_float_tensors(module)
        trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": list(filter(_should_decay, trainable)), "weight_decay": config.weight_decay},
            {"params": [parameter for parameter in trainable if not _should_decay(parameter)], "weight_decay": 0.0},
        ]
        self._optimizer = torch.optim.AdamW(groups, fused=True)
        self._parameters = [parameter for group in self._optimizer.param_groups for parameter in group["params"]]
        self.set_training_mode()

    def set_training_mode(self) -> None:
        self.module.train()
        for norm in self._frozen_norms:
            norm.eval()

    def try_compile(self, batch: Batch, target: Tensor, process_group: ProcessGroup) -> str:
        """Compile and warm up on `batch` without changing the network's state.

        Return an empty string on success. If any process fails, all stay in eager mode and the reason is returned.
        """
        buffers, failure = [buffer.clone() for buffer in self.module.buffers()], ""
        try:
            if self._forward is self.module:
                self._forward = CompiledForward(self.module, self.device)
            for _ in range(COMPILE_WARMUP_PASSES):
                self.compute_loss(batch, target).backward()
                self._optimizer.zero_grad()
        except FieldcastError:
            raise
        except Exception as error:  # compilers raise many types; a bug in the network will recur in eager mode
            failure = summarize_exception(getattr(error, "inner_exception", error))
        self._optimizer.zero_grad()
        for buffer, saved_buffer in zip(self.module.buffers(), buffers, strict=True):
            buffer.copy_(saved_buffer)
        if not any(process_group.all_gather(bool(failure))[0]):
            return ""
        self._forward = self.module
        return failure or "it failed in another process"

    def compute_loss(self, batch: Batch, target: Tensor) -> Tensor:
        with make_autocast(self.device, self.config.precision):
            return self.objective.compute_loss(self._forward, batch, target)

    def apply_gradients(self, loss: Tensor, step: int, fraction_done: float) -> None:
        """Backpropagate `loss` and update the weights. `fraction_done` is the completed fraction of the schedule."""
        loss.backward()
        if self.config.clip_norm:
            nn.utils.clip_grad_norm_(self._parameters, self.config.clip_norm)
        for group in self._optimizer.param_groups:
            group["lr"] = self.config.compute_learning_rate(step, fraction_done)
        self._optimizer.step()
        self._optimizer.zero_grad()
        if self.config.averaging:
            # The decay ramps up, so that the untrained initial weights do not dominate the average.
            get_ema_multi_avg_fn(min(self.config.averaging, (step + 1) / (step + 5)))(*self._ema_tensors, None)

    def get_state(self) -> dict[str, Any]:
        moments = self._optimizer.state_dict()["state"]
        return {
            "live": self.module.state_dict(),
            "averaged": self.evaluation_module.state_dict() if self.config.averaging else {},
            "moments": {str(index): parameter_state for index, parameter_state in moments.items()},
        }

    def load_state(self, state: dict[str, Any]) -> None:
        self.module.load_state_dict(state["live"])
        if self.config.averaging:
            self.evaluation_module.load_state_dict(state["averaged"])
        moments = {
            int(index): {
                name: _match_memory_format(value, self._parameters[int(index)])
                for name, value in parameter_state.items()
            }
            for index, parameter_state in state["moments"].items()
        }
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": moments})


def _match_memory_format(moment: Tensor, parameter: Tensor) -> Tensor:
    """Return `moment` in the memory format of `parameter`, as the fused optimizer requires."""
    return torch.empty_like(parameter).copy_(moment) if moment.ndim else moment


def _should_decay(parameter: Tensor) -> bool:
    """Return whether to decay `parameter`: kernels and location embeddings, not biases, norms or layer scales."""
    return sum(side > 1 for side in parameter.shape) > 1


def _find_frozen_norms(module: nn.Module) -> set[nn.Module]:
    """Return the norm layers within fully frozen submodules, whose running statistics must stay fixed too."""
    frozen = (
        submodule
        for submodule in module.modules()
        if {parameter.requires_grad for parameter in submodule.parameters()} == {False}
    )
    return {layer for submodule in frozen for layer in submodule.modules() if hasattr(layer, "running_mean")}


def _get_float_tensors(module: nn.Module) -> list[Tensor]:
    return [value for value in module.state_dict().values() if value.is_floating_point()]
