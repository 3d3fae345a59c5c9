"""Simulated clips that are regenerated for each epoch, so that a large network cannot memorize them."""

from collections.abc import Callable

import numpy as np

from fieldcast.core.errors import DataError, OptionError
from fieldcast.core.record import Record
from fieldcast.data.schema import Schema
from fieldcast.forecasters.registry import ModelSpec
from fieldcast.io.options import ReadOptions
from fieldcast.io.read import Source, read_dataset


def build_epoch_loader(
    simulate: Callable[[int], Source], spec: ModelSpec, schema: Schema, source: Record, read_options: ReadOptions
) -> Callable[[int], Record]:
    """Return a function from an epoch number to the record that `simulate` generates for it.

    Only clip collections are supported: for a single series, regenerated values could leak the steps scored later.
    """
    if not spec.is_network:
        raise OptionError(f"fresh applies to the epochs of a network, but {spec.name} is not one.\nRemove `fresh`.")
    if source.n_clips < 2:
        raise OptionError("fresh requires a collection of clips, but the data is one series.\nRemove `fresh`.")

    def load_epoch(epoch: int) -> Record:
        record = schema.to_record(read_dataset(simulate(epoch), read_options.with_variables(schema.roles.variables)))
        if not np.array_equal(record.time_indices, source.time_indices):
            raise DataError(
                f"fresh({epoch}) gave {_describe_shape(record)}, but the data has {_describe_shape(source)}.\n"
                "Give as many clips as the data has, with the same times."
            )
        return record

    return load_epoch


def _describe_shape(record: Record) -> str:
    return f"{record.n_clips} clips of {record.span} steps"
