"""Statistics and correlations of the untransformed data, by variable and by location."""

from collections.abc import Mapping
from math import prod

import numpy as np
import pandas as pd

from fieldcast.core.record import Record
from fieldcast.core.sampling import SampleLimit, subsample
from fieldcast.data.schema import Schema
from fieldcast.forecasters.starima.diagnostics.descriptive import (
    compute_correlations,
    describe_columns,
    pool_descriptions,
    sample_varying_locations,
)
from fieldcast.inference.coefficients import label_coefficients

_STEP_LIMIT = SampleLimit(2**23, min_count=128)
_MAX_CORRELATED_LOCATIONS = 64


def summarize_data(record: Record, schema: Schema) -> dict[str, pd.DataFrame]:
    """Return the descriptive tables of `record`, by name. Correlations use a sample of the steps if it is large."""
    names, observed = record.roles.variables, np.flatnonzero(record.geometry.mask)
    labels = record.geometry.get_labels(observed)
    chunks = [describe_columns(values[:, :, observed]) for _, values in record.iter_chunks()]
    chunk_statistics = {key: np.stack([chunk[key] for chunk in chunks]) for key in chunks[0]}
    location_statistics = pool_descriptions(chunk_statistics)  # each (variable, location)
    overall = pool_descriptions({key: values.T for key, values in location_statistics.items()})
    steps = subsample(record.time_indices, prod(record.frame_shape), _STEP_LIMIT)
    sample = record.read(steps)[:, :, observed] - location_statistics["mean"]
    variable_correlations = compute_correlations(sample.transpose(0, 2, 1).reshape(-1, len(names)))
    by_location = {
        name: pd.DataFrame({"location": observed} | {key: values[index] for key, values in location_statistics.items()})
        for index, name in enumerate(names)
    }
    step_count = len(record.time_indices)
    location_table = _add_missing_fraction(concatenate_by_variable(by_location), step_count)
    pair_tables = {name: _build_pair_correlations(sample[:, index], labels) for index, name in enumerate(names)}
    return {
        "statistics": _add_missing_fraction(pd.DataFrame({"variable": names} | overall), step_count * len(observed)),
        "location_statistics": label_coefficients(location_table, schema),
        "correlations": pd.DataFrame(variable_correlations, pd.Index(names, name="variable"), names),
        "location_correlations": concatenate_by_variable(pair_tables),
    }


def _add_missing_fraction(statistics: pd.DataFrame, total_count: int) -> pd.DataFrame:
    return statistics.assign(missing=1 - statistics["count"] / total_count)


def _build_pair_correlations(values: np.ndarray, labels: np.ndarray) -> pd.DataFrame:
    sample = sample_varying_locations(values, _MAX_CORRELATED_LOCATIONS)
    first, second = np.triu_indices(len(sample), 1)
    pair_correlations = compute_correlations(values[:, sample])[first, second]
    return pd.DataFrame(
        {"location": labels[sample[first]], "other": labels[sample[second]], "correlation": pair_correlations}
    )


def concatenate_by_variable(frames: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """Concatenate `frames` into one table, with their keys in a `variable` column."""
    nonempty = {name: frame for name, frame in frames.items() if len(frame)} or frames
    return pd.concat(nonempty, names=["variable"]).reset_index("variable").reset_index(drop=True)
