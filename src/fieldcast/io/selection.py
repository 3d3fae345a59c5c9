"""Select levels, members, stations, areas and periods."""

import logging
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from fieldcast.core.errors import DataError, OptionError, format_list, make_unknown_name_error
from fieldcast.core.time_axis import format_time
from fieldcast.io.coordinates import find_horizontal_coords, is_layer, is_level, is_member
from fieldcast.io.grids.formats import LabeledDataset

type LabeledDatasets = list[LabeledDataset]
type Box = tuple[float, float, float, float]


def select_labels(parts: LabeledDatasets, selection: Mapping[str, Any]) -> LabeledDatasets:
    """Apply `selection` to `parts`. Parts without the dimension are kept; those with only other labels are dropped."""
    for name, values in selection.items():
        if name == "time":
            raise OptionError("`select` does not apply to time.\nUse `period`, as in 2020-01/2020-06.")
        if isinstance(values, slice):
            raise OptionError(f"`select` takes no slice, as given for {name}.\nList the values, as in [850, 700].")
        selected = list(_select_along(parts, name, values))
        before, after = ({key for _, part in datasets for key in part.data_vars} for datasets in (parts, selected))
        if dropped := before - after:
            logging.getLogger("fieldcast").warning(
                "%s has no %s=%s, and is dropped.", format_list(dropped), name, values
            )
        parts = selected
    return parts


def _select_along(parts: LabeledDatasets, name: str, values: Any) -> Iterator[LabeledDataset]:
    """Select `values` along `name`. They may be distributed over the parts, as with one file per level or station."""
    dims = [_resolve_dim_name(part, name) for _, part in parts]
    if not any(dims):
        available_dims = dict.fromkeys(dim for _, part in parts for dim in part.dims if dim != "time")
        raise make_unknown_name_error("dimension to select along called", name, available_dims)
    available_labels = [
        np.atleast_1d(part[dim].values if dim else []) for (_, part), dim in zip(parts, dims, strict=True)
    ]
    indices = [[_find_label_index(labels, value) for value in np.atleast_1d(values)] for labels in available_labels]
    if any(set(matches) == {None} for matches in zip(*indices, strict=True)):
        choices = dict.fromkeys(label for labels in available_labels for label in labels.tolist())
        raise OptionError(f"The data has no {name}={values}.\nChoose from: {format_list(choices)}.")
    for (label, part), dim, matches in zip(parts, dims, indices, strict=True):
        rows = [row for row in matches if row is not None]
        if dim is None or (rows and dim not in part.dims):
            yield label, part
        elif rows:
            yield label, part.isel({dim: rows if np.ndim(values) else rows[0]})


def _resolve_dim_name(part: xr.Dataset, name: str) -> str | None:
    """Return the dimension or scalar coordinate for `name`. "level" and "member" match any known alias."""
    names = {
        str(candidate).lower(): str(candidate)
        for candidate in (*part.dims, *part.coords)
        if candidate in part.dims or not part[candidate].ndim
    }
    if name.lower() in names:
        return names[name.lower()]
    predicate = {"level": is_level, "member": is_member}.get(name.lower())
    candidates = [
        candidate
        for candidate in names.values()
        if predicate and predicate(candidate) and is_layer(candidate, part.dims)
    ]
    # The scalar height of a surface field is not a selectable level.
    return next(
        (candidate for candidate in candidates if candidate in part.dims or candidate.lower() != "height"), None
    )


def _find_label_index(labels: np.ndarray, value: Any) -> int | None:
    if labels.dtype.kind in "iuf":
        try:
            matches = np.isclose(labels, float(value), rtol=1e-6, atol=0)
        except ValueError:
            return None
    else:
        matches = labels.astype(str) == str(value).strip()
    return int(matches.argmax()) if matches.any() else None


def crop_to_box(dataset: xr.Dataset, box: Box, variables: Sequence[Hashable]) -> xr.Dataset:
    """Crop the locations of `variables` to `box`. Other grids are unchanged, so that they can be interpolated."""
    is_geographic_by_coords: dict[tuple[str, str], bool] = {}
    for name in variables:
        geographic = find_horizontal_coords(dataset[name].coords, True)
        if names := geographic or find_horizontal_coords(dataset[name].coords, False):
            is_geographic_by_coords[names] = bool(geographic)
    if not is_geographic_by_coords:
        raise DataError("The data has no latitude and longitude, nor x and y, so `box` cannot crop it.\nRemove `box`.")
    for names, is_geographic in is_geographic_by_coords.items():
        dataset = _crop_coords(dataset, box, names, is_geographic)
    return dataset


def _crop_coords(dataset: xr.Dataset, box: Box, names: tuple[str, str], geographic: bool) -> xr.Dataset:
    """Crop along the coordinates `names`. A curvilinear grid keeps the smallest rectangle that contains `box`."""
    west, south, east, north = box
    y, x = (dataset[name].variable.to_base_variable().load() for name in names)
    tolerance = 1e-6 * max(map(abs, box))  # include edge cells whose coordinates are rounded to float32
    eastward, width = x - (west - tolerance), east - west
    if geographic:
        eastward = eastward % 360
        width = width if width >= 360 else width % 360
    is_inside = (
        (y >= south - tolerance) & (y <= north + tolerance) & (eastward >= 0) & (eastward <= width + 2 * tolerance)
    )
    if not is_inside.any():
        extents = [
            f"{name} {coord.values.min():g} to {coord.values.max():g}"
            for name, coord in zip(names, (y, x), strict=True)
        ]
        raise OptionError(
            f"box={box} contains none of the data, which spans {format_list(extents)}.\nGive west, south, east, north."
        )
    rows = {
        dim: np.flatnonzero(is_inside.any([other for other in is_inside.dims if other != dim]))
        for dim in is_inside.dims
    }
    if x.ndim == 2:
        return dataset.isel({dim: slice(selected[0], selected[-1] + 1) for dim, selected in rows.items()})
    if geographic and x.dims != y.dims and np.diff(selected := rows[x.dims[0]]).max(initial=1) > 1:
        # The box crosses the grid's longitude wrap. Join both sides, in the longitude convention of the box.
        rows[x.dims[0]] = selected = selected[np.argsort(eastward.values[selected])]
        wrap_counts = np.round((west + eastward.values[selected] - x.values[selected]) / 360)
        return dataset.isel(rows).assign_coords(
            {names[1]: x[selected].copy(data=x.values[selected] + 360 * wrap_counts)}
        )
    return dataset.isel(rows)


def select_period(dataset: xr.Dataset, period: tuple[str | None, str | None]) -> xr.Dataset:
    """Select `period`, including both bounds. A bound such as "2020-06" covers the entire month."""
    times = dataset["time"].values
    extent_message = f"The data runs from {format_time(times[0])} to {format_time(times[-1])}"
    try:
        if times.dtype.kind in "iuf":
            first, last = (
                default if end is None else float(end) for end, default in zip(period, (-np.inf, np.inf), strict=True)
            )
            selected = dataset.isel(time=(times >= first) & (times <= last))
        elif all(end is None or end[:4].isdigit() for end in period):
            selected = dataset.sel(time=slice(*period))
        else:
            raise ValueError(period)
    except (ValueError, TypeError, KeyError) as error:
        raise OptionError(
            f"period={period} is not allowed: its ends should be dates, year first.\n{extent_message}."
        ) from error
    if not selected.sizes["time"]:
        raise OptionError(f"period={period} contains no time step.\n{extent_message}.")
    return selected
