"""Serialization of the objects that are shared with cluster workers."""

import io
import pickle
from dataclasses import dataclass, fields
from functools import cached_property
from math import inf
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cloudpickle
import numpy as np

from fieldcast.core.forecaster import Forecaster, Stage
from fieldcast.forecasters.pipeline import iter_stages
from fieldcast.forecasters.regressors.models import CustomRegressor
from fieldcast.serialization import model_file


@dataclass(frozen=True, eq=False)
class SerializedPayload:
    """A pickled object that stays serialized in the scheduler and in transit. Each worker unpickles it once."""

    pickled: bytes

    @classmethod
    def from_object(cls, content: object, max_bytes: float = inf) -> "SerializedPayload":
        """Pickle `content`. Raise `OverflowError`, before copying them, if its arrays exceed `max_bytes`."""
        file = io.BytesIO()
        _PayloadPickler(file, max_bytes).dump(content)
        return cls(file.getvalue())

    @cached_property
    def content(self) -> Any:
        return pickle.loads(self.pickled)

    def __reduce__(self) -> tuple[type["SerializedPayload"], tuple[bytes]]:
        return SerializedPayload, (self.pickled,)


class _PayloadPickler(cloudpickle.Pickler):
    """Pickles forecasters as model files, which exclude caches, device tensors and training data."""

    def __init__(self, file: io.BytesIO, max_bytes: float) -> None:
        super().__init__(file)
        self.remaining_bytes = max_bytes

    def reducer_override(self, item: object) -> Any:
        if isinstance(item, np.ndarray):
            self.remaining_bytes -= item.nbytes
            if self.remaining_bytes < 0:
                raise OverflowError
        if isinstance(item, Forecaster) and _can_save_as_model_file(item):
            unsaved_fields = [_get_unsaved_fields(stage) for stage in iter_stages(item)]
            return _restore_forecaster, (model_file.to_bytes(item), unsaved_fields)
        return super().reducer_override(item)


def _can_save_as_model_file(forecaster: Forecaster) -> bool:
    """Return False if `forecaster` contains a custom regressor, which the model file may not support."""
    return not any(isinstance(stage, CustomRegressor) for stage in iter_stages(forecaster))


def _get_unsaved_fields(stage: Stage) -> dict[str, Any]:
    """Return the fields that prediction requires but the model file omits. Their metadata has `pickled` set."""
    return {field.name: getattr(stage, field.name) for field in fields(stage) if field.metadata.get("pickled")}


def _restore_forecaster(content: bytes, unsaved_fields: list[dict[str, Any]]) -> Forecaster:
    """Load a forecaster from model file `content`, and restore each stage's `unsaved_fields`."""
    with TemporaryDirectory(prefix="fieldcast-", ignore_cleanup_errors=True) as directory:
        (path := Path(directory, "model")).write_bytes(content)
        forecaster: Forecaster = model_file.read(path)
    for stage, values in zip(iter_stages(forecaster), unsaved_fields, strict=True):
        vars(stage).update(values)
    return forecaster
