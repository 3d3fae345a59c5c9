"""The outcome of training a network, as the model file stores it. This module does not import torch."""

from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True, eq=False)
class TrainingReport:
    """The size of a trained network, the values that training resolved, its validation curve and why it stopped."""

    parameter_count: int = 0
    step_count: int = 0
    batch_size: int = 0
    tile: int | None = None  # the side of the tiles that the grid is cut into; None for the whole grid
    is_compiled: bool = False
    schedule_steps: int | None = None  # the length of the schedule, if the learning rate or the network followed one
    notes: tuple[str, ...] = ()
    best_step: int = 0  # the step whose weights were selected; 0 if training never improved on the initial ones
    stop_reason: str = ""  # steps, stalled, time or diverged
    has_baseline: bool = False  # whether the network was trained on a baseline's errors
    curve: np.ndarray = field(default_factory=lambda: np.empty((0, 2)))  # rows of (step, validation loss)

    def describe_stop_reason(self, learning_rate: float, validation_interval: int) -> tuple[str, ...]:
        """Return notes for the user on how the training ended."""
        if self.stop_reason == "diverged":
            return (
                f"The loss stopped being finite by step {self.step_count}, so the last good weights are used, those "
                f"of step {self.best_step}. A learning_rate below {learning_rate:g} may help.",
            )
        if not self.best_step and not self.has_baseline:
            return ("Training never improved the network on validation, so it is as it was before training.",)
        is_improving = self.best_step and len(self.curve) and self.best_step > self.step_count - 2 * validation_interval
        if self.stop_reason == "time" and is_improving:
            return ("Training was stopped by the time budget while it was still improving; a longer one may help.",)
        return ()
