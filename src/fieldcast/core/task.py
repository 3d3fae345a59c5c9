"""The forecasting problem that a forecaster is fitted for."""

from dataclasses import dataclass

import numpy as np

from fieldcast.core.record import Record
from fieldcast.core.sampling import SampleLimit, subsample


@dataclass(frozen=True)
class ForecastTask:
    """The history, horizon, validation split and random seed of one fit."""

    history: int
    horizon: int
    validation_start: int | None = None  # steps from this time index on are used for validation only
    seed: int = 0

    def select_training_steps(self, record: Record) -> Record:
        """Return the steps of `record` before `validation_start`."""
        return record.select_before(self.validation_start)

    def find_training_origins(self, record: Record) -> np.ndarray:
        return self.select_training_steps(record).find_origins(self.history, self.horizon)

    def sample_validation_origins(self, record: Record, forward_pass_count: int = 1) -> np.ndarray:
        """Return a stratified sample of the origins from `validation_start` on.

        The sample is bounded because it is forecast repeatedly, with `forward_pass_count` network passes per origin.
        """
        origins = record.find_origins(self.history, self.horizon)
        start = np.inf if self.validation_start is None else self.validation_start
        max_count = 48 if record.is_out_of_core else 160  # out of core, each origin requires a separate read
        limit = SampleLimit(2**21, min_count=16, max_count=max_count)
        return subsample(origins[origins >= start], record.geometry.size * forward_pass_count, limit)
