"""Write a forecast as a long Parquet table."""

from itertools import chain
from pathlib import Path

import pyarrow.parquet as pq
import xarray as xr

from fieldcast.io.writers.metadata import serialize_attrs
from fieldcast.io.writers.table import LongTable


def check_forecast(forecast: xr.Dataset) -> None:
    """Accept any forecast."""


def write_forecast(forecast: xr.Dataset, path: Path) -> None:
    batches = LongTable.from_forecast(forecast).iter_batches()
    first = next(batches)
    schema = first.schema.with_metadata({"PANDAS_ATTRS": serialize_attrs(forecast.attrs)})  # pandas reads it as `attrs`
    with path.open("wb") as file, pq.ParquetWriter(file, schema) as writer:
        for batch in chain([first], batches):
            writer.write_batch(batch)
