"""The inputs of one forecast, and the reference values that attributions are measured from."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fieldcast.core.errors import DataError
from fieldcast.core.forecaster import Forecaster
from fieldcast.core.record import Record
from fieldcast.core.time_axis import CLIP_STRIDE

type ReferenceFunction = Callable[[np.ndarray], np.ndarray]
"""Maps time indices to uninformative reference values: (step, channel, location)."""

_MAX_VALUES = 2**26
_TRUNCATION_TOLERANCE = 1e-4
"""Older steps are dropped once they jointly change no forecast by this fraction of the largest deviation."""


@dataclass(frozen=True)
class OutputIndex:
    """The zero-based indices of one forecast value."""

    lead: int
    channel: int
    location: int


@dataclass(frozen=True, eq=False)
class AttributionInputs:
    """Consecutive time steps up to an origin, and beyond it if there are known inputs.

    `reference` is NaN exactly where `values` is, so missing values receive no attribution.
    """

    source: Record  # provides metadata only; its time steps are unused
    origin: int
    time_indices: np.ndarray
    values: np.ndarray  # (step, channel, location)
    reference: np.ndarray
    layers: np.ndarray  # (channel,): a direction's sine and cosine form one layer, and are occluded together

    @classmethod
    def from_record(
        cls,
        forecaster: Forecaster,
        record: Record,
        origin: int,
        horizon: int,
        reference: ReferenceFunction,
        layers: np.ndarray,
    ) -> "AttributionInputs":
        """Extract the steps that measurably affect the forecast from `origin`.

        The forecaster's `context_length` can be hundreds of steps longer, or unbounded.
        """

        def build_window(steps: int) -> "AttributionInputs":
            time_indices = np.arange(origin - steps, origin + horizon if record.roles.known else origin)
            _check_size(record, time_indices)
            values = record.read(time_indices)
            values[steps:, : len(record.roles.targets + record.roles.covariates)] = np.nan
            reference_input = np.where(np.isnan(values), values, reference(time_indices).astype(values.dtype))
            return cls(record, origin, time_indices, values, reference_input, layers)

        available = origin - int(record.time_indices[0])
        context = (
            available if forecaster.context_length is None else int(np.clip(forecaster.context_length, 1, available))
        )
        steps = max(forecaster.min_history, 1)
        if steps >= context:
            return build_window(context)
        full_context = record.select_steps(record.time_indices >= origin - context)
        reference_input = full_context.map(
            lambda time_indices, values: np.where(np.isnan(values), values, reference(time_indices))
        )
        expected = np.stack(
            [forecaster.predict(endpoint, np.array([origin]))[0] for endpoint in (full_context, reference_input)]
        )
        deviation = np.nanmax(np.abs(expected[0] - expected[1]), axis=(0, 2), keepdims=True)
        tolerance = _TRUNCATION_TOLERANCE * deviation + 2 * np.spacing(np.abs(expected))
        while (
            steps < context and (np.abs(build_window(steps).predict_endpoints(forecaster) - expected) > tolerance).any()
        ):
            steps *= 2
        return build_window(min(steps, context))

    def stack_copies(self, values: np.ndarray) -> tuple[Record, np.ndarray]:
        """Return `values`, of shape (copy, step, channel, location), as clips of one record, and their origins."""
        clip_offsets = CLIP_STRIDE * np.arange(len(values))
        time_indices = (clip_offsets[:, None] + self.time_indices).ravel()
        record = replace(self.source, time_indices=time_indices, values=values.reshape(-1, *values.shape[2:]))
        return record, self.origin + clip_offsets

    @property
    def endpoints(self) -> tuple[Record, Record]:
        """The values and the reference, as records."""
        return self.stack_copies(self.values[None])[0], self.stack_copies(self.reference[None])[0]

    def predict_endpoints(self, forecaster: Forecaster) -> np.ndarray:
        """Return the forecasts from the values and from the reference: (2, lead, target, location)."""
        return np.stack([forecaster.predict(endpoint, np.array([self.origin]))[0] for endpoint in self.endpoints])

    def apply_transform(self, transform: Callable[[Record], Record]) -> "AttributionInputs":
        """Return a copy with `transform` applied to both the values and the reference."""
        values, reference = (transform(endpoint).read(self.time_indices) for endpoint in self.endpoints)
        return replace(self, values=values, reference=reference)

    def sum_by_layer(self, values: np.ndarray) -> np.ndarray:
        """Sum `values` from (step, channel, location) to (step, layer, location)."""
        return np.stack([values[:, self.layers == layer].sum(axis=1) for layer in range(self.layers.max() + 1)], axis=1)


def _check_size(record: Record, time_indices: np.ndarray) -> None:
    if (size := len(time_indices) * record.frame_shape[0] * record.frame_shape[1]) > _MAX_VALUES:
        raise DataError(
            f"This forecast depends on at least {size:,} values, but an explanation is limited to {_MAX_VALUES:,}.\n"
            "Select fewer steps with `period`, or fit a model on a smaller area."
        )
