"""The inputs that a call names in its options, which no output may overlap."""

from collections.abc import Mapping
from typing import Any

from fieldcast.io.paths import InputPaths, get_input_paths
from fieldcast.runtime.atomic_write import expand_user_path
from fieldcast.training.external import is_external_forecast

_PATH_OPTIONS = ("stations", "init", "regions", "polygons", "reference")
_NAME_OR_FILE_OPTIONS = ("at", "mask", "weights")


def collect_input_paths(data: Any, options: Mapping[str, Any]) -> InputPaths:
    """Return the paths that a call reads: those of `data`, and those that `options` name."""
    baseline = options.get("baseline")  # which may also name a model
    sources = [data, *map(options.get, _PATH_OPTIONS), baseline if is_external_forecast(baseline) else None]
    for value in map(options.get, _NAME_OR_FILE_OPTIONS):
        if isinstance(value, str):  # `weights` may be several files with commas between
            sources += [
                name for name in (value, *value.split(",")) if expand_user_path(name).is_file() or ".zarr" in name
            ]
        else:
            sources.append(value)
    return get_input_paths(*sources)
