"""The entries of a `RunFingerprint` for the data and the options of a fit.

The data fingerprint covers every value of a record up to 512 MiB. For a larger record it covers 32 steps and each
location's count, sum and extremes, and for an external forecast it covers 32 fields. It excludes the storage chunks,
although they determine the batch order. A custom network is identified by the names and shapes of its weights, and
`extra_loss` by its name and `partial` arguments.
"""

from collections.abc import Iterable

import numpy as np
import xarray as xr

from fieldcast.core import limits
from fieldcast.core.record import Record
from fieldcast.core.sampling import sample_stratified
from fieldcast.data.statistics import Statistics
from fieldcast.runtime.fingerprint import compute_digest
from fieldcast.training.config import FitConfig

_SAMPLE_STEPS = 32


def fingerprint_record(record: Record) -> dict[str, object]:
    """Return the fingerprint entries of `record`."""
    geometry, time_indices, external_forecast = record.geometry, record.time_indices, record.external_forecast
    first, last = map(record.time_axis.format_index, time_indices[[0, -1]])
    entries: dict[str, object] = {
        "the variables": ", ".join(record.roles.variables + record.roles.static),
        "the period": f"{len(time_indices)} steps from {first} to {last}",
        "the shape": " x ".join(map(str, geometry.shape)),
        "the fingerprint of the locations": compute_digest([geometry.coordinates]),
        "the fingerprint of the values": compute_digest(
            [time_indices, record.static], _iter_fingerprint_arrays(record)
        ),
    }
    if external_forecast is not None:
        sample = external_forecast.fields.read(
            sample_stratified(np.arange(len(external_forecast.time_indices)), _SAMPLE_STEPS)
        )
        entries["the fingerprint of the baseline"] = compute_digest(
            [external_forecast.time_indices, external_forecast.issue_indices, sample]
        )
    return entries


def _iter_fingerprint_arrays(record: Record) -> Iterable[np.ndarray]:
    """Yield all values if they fit in memory, and otherwise per-location statistics and a sample of steps.

    Fitting computes those statistics anyway.
    """
    if len(record.time_indices) * np.prod(record.frame_shape) <= limits.MEMORY_VALUES:
        yield from (values for _, values in record.iter_chunks())
        return
    statistics = Statistics.from_record(record)
    yield from (statistics.counts, statistics.sums, statistics.lows, statistics.highs)
    yield from map(record.read, record.iter_batches(sample_stratified(record.time_indices, _SAMPLE_STEPS)))


def fingerprint_datasets(datasets: Iterable[xr.Dataset]) -> dict[str, object]:
    """Return the fingerprint entry of unconverted `datasets`: each variable's shape, and 32 steps or clips of it."""
    variables = [variable for dataset in datasets for variable in dataset.data_vars.values()]
    samples = (
        np.nan_to_num(variable[sample_stratified(np.arange(len(variable)), _SAMPLE_STEPS)].values)
        for variable in variables
    )
    return {"the fingerprint of the values": compute_digest((variable.shape for variable in variables), samples)}


def fingerprint_config(config: FitConfig) -> dict[str, object]:
    """Return the fingerprint entries of the options that determine the fitted model.

    Read options are covered by the data's entries. Of the runtime options, only `time_budget` affects the result.
    """
    entries: dict[str, object] = {"model": config.spec.name, **config.result_options, **config.task.model_dump()}
    if config.runtime.time_budget is not None:
        entries["time_budget"] = config.runtime.time_budget
    if config.masking is not None:
        entries["masking"] = config.masking
    if config.init is not None:
        entries["init"] = [network.weights for network in config.init.networks]
    return entries
