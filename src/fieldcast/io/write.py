"""Write a forecast in the format given by the file extension."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import xarray as xr

from fieldcast.core.errors import FileError, summarize_exception
from fieldcast.core.optional import import_optional
from fieldcast.io.grids.formats import is_zarr
from fieldcast.io.overwrite import MODEL_ATTRIBUTE, validate_no_observations
from fieldcast.io.paths import SuffixRule, suggest_suffixes, validate_output_path
from fieldcast.io.writers import UnsupportedOutputError
from fieldcast.io.writers.metadata import add_cf_metadata
from fieldcast.runtime.atomic_write import DirectoryFormat, PathLike, expand_user_path, write_atomically


@dataclass(frozen=True)
class _OutputFormat:
    """An output format and its lazily imported writer."""

    suffixes: tuple[str, ...]
    module: str  # in fieldcast.io.writers
    function: str = "write_forecast"
    dependency: tuple[str, str] | None = None  # an optional library, and the extra that installs it
    directory_format: DirectoryFormat | None = None
    sidecar_suffixes: tuple[str, ...] = ()  # cache files of other programs, which are stale after overwriting

    def check_forecast(self, forecast: xr.Dataset) -> None:
        import_module(f"fieldcast.io.writers.{self.module}").check_forecast(forecast)

    def write_forecast(self, forecast: xr.Dataset, path: Path) -> None:
        getattr(import_module(f"fieldcast.io.writers.{self.module}"), self.function)(forecast, path)


_FORMATS = (
    _OutputFormat((".nc", ".nc4"), "netcdf"),
    _OutputFormat((".zarr",), "zarr", directory_format=DirectoryFormat("Zarr store", is_zarr)),
    _OutputFormat(
        (".tif", ".tiff"), "geotiff", dependency=("rioxarray", "geotiff"), sidecar_suffixes=(".aux.xml", ".ovr")
    ),
    _OutputFormat((".csv",), "csv"),
    _OutputFormat((".csv.gz",), "csv", "write_gzipped"),
    _OutputFormat((".parquet",), "parquet"),
)

_ANY_FORMAT_RULE = SuffixRule(
    (
        *(output_format.suffixes[0] for output_format in _FORMATS),
        *(suffix for output_format in _FORMATS for suffix in output_format.suffixes[1:]),
    ),
    "its extension names no known format",
)


def check_output(
    path: PathLike, like: xr.Dataset | None = None, *, sources: Sequence[Any] = (), rule: SuffixRule = _ANY_FORMAT_RULE
) -> None:
    """Raise the errors of `write` early, before training.

    `like` has the dimensions, coordinates and attributes of the future forecast. One time step suffices, and its values
    are ignored. `path` must overlap no input of `sources`, and `rule` may restrict it to some of the formats.
    """
    output_format = _resolve_format(path, sources, rule)
    if like is None:
        return
    validate_no_observations(path, like.data_vars)
    like = add_cf_metadata(like)
    with _wrap_format_errors(path, output_format, like), TemporaryDirectory() as directory:
        output_format.check_forecast(like)
        # A trial write of a small subset finds library-specific errors, such as reserved attribute names.
        output_format.write_forecast(like.head(2).compute(), Path(directory, "corner"))


def write(forecast: xr.Dataset, path: PathLike) -> None:
    """Write a forecast as NetCDF, Zarr, GeoTIFF, CSV or Parquet, according to the extension of `path`.

    An existing output is replaced only when the new one is complete.

    Parameters
    ----------
    forecast
        A Dataset from `Model.predict`, `products`, `backtest` or `fill`.
    path
        The file or Zarr store to write.

    Raises
    ------
    FileError
        If the format is unknown or cannot hold the forecast, or `path` cannot be written or overlaps an input.

    Examples
    --------
    >>> model = fc.fit("era5.nc", "linear", target="t2m", period="2020/2022")
    >>> fc.write(model.predict("era5.nc"), "forecast.nc")
    """
    output_format = _resolve_format(path, [forecast])
    if not forecast.data_vars or not all(forecast.sizes.values()):
        raise FileError(f"Cannot write {path}: the forecast holds no values.\nCheck what you selected from it.")
    if MODEL_ATTRIBUTE in forecast.attrs:
        validate_no_observations(path, forecast.data_vars)
    forecast = add_cf_metadata(forecast).compute()
    with (
        _wrap_format_errors(path, output_format, forecast),
        write_atomically(path, output_format.directory_format) as temporary_path,
    ):
        output_format.check_forecast(forecast)
        output_format.write_forecast(forecast, temporary_path)
    for suffix in output_format.sidecar_suffixes:
        with suppress(OSError):
            Path(f"{expand_user_path(path)}{suffix}").unlink()


def _resolve_format(path: PathLike, sources: Sequence[Any], rule: SuffixRule = _ANY_FORMAT_RULE) -> _OutputFormat:
    """Return the output format for `path`, after validating `path` against `sources` and `rule`."""
    matches = [candidate for candidate in _FORMATS if Path(path).name.lower().endswith(candidate.suffixes)]
    validate_output_path(path, *sources, rule=rule, directory_format=matches[0].directory_format if matches else None)
    output_format = matches[0]
    if output_format.dependency:
        import_optional(*output_format.dependency, f"Writing {path}")
    return output_format


@contextmanager
def _wrap_format_errors(path: PathLike, output_format: _OutputFormat, forecast: xr.Dataset) -> Iterator[None]:
    """Convert a writer's error into a FileError that lists the formats that can store `forecast`."""
    try:
        yield
    except (UnsupportedOutputError, ValueError, TypeError, AttributeError) as error:  # libraries raise the last three
        alternatives = [
            candidate
            for candidate in _FORMATS
            if candidate is not output_format and not candidate.dependency and _can_store(candidate, forecast)
        ]
        remedy = suggest_suffixes([candidate.suffixes[0] for candidate in alternatives])
        raise FileError(f"Cannot write {path}: {summarize_exception(error)}.\n{remedy}") from error


def _can_store(candidate: _OutputFormat, forecast: xr.Dataset) -> bool:
    try:
        candidate.check_forecast(forecast)
    except UnsupportedOutputError:
        return False
    return True
