"""Readers of non-NetCDF HDF5 files: plain arrays, and KNMI and ODIM radar images."""

import re
from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fieldcast.core.errors import DataError
from fieldcast.core.optional import import_optional
from fieldcast.io.grids import crs, filename_parsing, lazy
from fieldcast.io.grids.arrays import FileArrays, open_arrays
from fieldcast.io.grids.formats import LabeledDataset, wrap_read_errors
from fieldcast.io.grids.frames import Frame, assemble_frames
from fieldcast.io.options import GridOptions

_ODIM_UNITS = {"DBZH": "dBZ", "DBZV": "dBZ", "TH": "dBZ", "TV": "dBZ", "RATE": "mm h-1", "ACRR": "mm"}
_NUMBER_PATTERN = r"[-+]?[\d.]+(?:e[-+]?\d+)?"


def open_hdf5(paths: list[Path], options: GridOptions) -> Iterator[LabeledDataset]:
    h5py = import_optional("h5py", "hdf5", "Reading HDF5")
    frames: list[Frame] = []
    array_files = {}
    for path, (time, _) in zip(paths, filename_parsing.parse_file_dates(paths, options.date_pattern), strict=True):
        with wrap_read_errors(path), h5py.File(path, "r") as file:
            if "image1/image_data" in file:
                frames += _iter_knmi_frames(path, file, time)
            elif "what" in file and "dataset1" in file:
                frames += _iter_odim_frames(path, file, time)
            else:
                array_files[path] = _collect_arrays(path, _list_arrays(file))
    yield from assemble_frames(frames)
    yield from open_arrays(array_files, options)


def _list_arrays(file: Any) -> list[Any]:
    nodes: list[Any] = []
    file.visititems(lambda _, node: nodes.append(node))
    return [node for node in nodes if getattr(node, "shape", None)]


def _read_attrs(node: Any, group: str = ".") -> dict[str, Any]:
    """Return attributes as Python numbers and strings, unwrapped from arrays and bytes."""
    attrs = {}
    for key, value in node[group].attrs.items() if group in node or group == "." else ():
        value = np.asarray(value).item() if np.size(value) == 1 else value
        attrs[key] = value.decode(errors="replace") if isinstance(value, bytes) else value
    return attrs


def _wrap_array(path: Path, array: Any, attrs: dict[str, Any], packing: tuple[Any, ...] | None) -> lazy.FileBackedArray:
    """Wrap `array` for lazy reading. `packing` is (fill values, scale, offset)."""
    lazy.check_size(path, array.shape, array.dtype)
    dtype = lazy.get_unpacked_dtype(array.dtype) if packing else array.dtype
    return lazy.FileBackedArray(array.shape, dtype, partial(_read_array, path.absolute(), array.name, packing), attrs)


def _read_array(path: Path, name: str, packing: tuple[Any, ...] | None, key: Any) -> np.ndarray:
    import h5py

    with wrap_read_errors(path), h5py.File(path, "r") as file:
        raw = np.asarray(file[name][key])
    if raw.dtype.kind == "O":
        return raw.astype(bytes)
    return lazy.unpack_values(raw, *packing) if packing else raw


def _collect_arrays(path: Path, arrays: list[Any]) -> FileArrays:
    name_counts = Counter(array.name.rpartition("/")[2] for array in arrays)
    contents = {}
    for array in arrays:
        attrs, base_name = _read_attrs(array.parent, array.name), array.name.rpartition("/")[2]
        missing = [
            marker for key in ("_FillValue", "missing_value", "nodata") for marker in np.ravel(attrs.get(key, []))
        ]
        scale, offset = attrs.get("scale_factor", attrs.get("gain", 1)), attrs.get("add_offset", attrs.get("offset", 0))
        is_packed = array.dtype.kind in "iuf" and (missing or (scale, offset) != (1, 0))
        selected_attrs: dict[str, Any] = {
            key: attrs[key] for key in ("units", "long_name", "standard_name", "calendar") if key in attrs
        }
        name = base_name if name_counts[base_name] == 1 else array.name.strip("/").replace("/", "_")
        contents[name] = _wrap_array(path, array, selected_attrs, (missing, scale, offset) if is_packed else None)
    return contents


def _build_frame(
    path: Path, name: str, time: Any, array: lazy.FileBackedArray, georeference: crs.Georeference | None
) -> Frame:
    return Frame(
        path,
        name,
        time,
        partial(array.read, ...),
        array.shape,
        array.dtype,
        georeference=georeference,
        attrs=array.attrs,
    )


def _iter_knmi_frames(path: Path, file: Any, time: np.datetime64 | None) -> Iterator[Frame]:
    if time is None and (end := _read_attrs(file, "overview").get("product_datetime_end")):
        time = np.datetime64(datetime.strptime(end, "%d-%b-%Y;%H:%M:%S.%f"), "us")
    images = {key: _read_attrs(file, key) for key in file if re.fullmatch(r"image\d+", key)}
    quantities = [attrs.get("image_geo_parameter", key) for key, attrs in images.items()]
    for key, quantity in zip(images, quantities, strict=True):
        calibration = _read_attrs(file[key], "calibration")
        formula = calibration.get("calibration_formulas", "GEO=1*PV").replace(" ", "").replace("+-", "-")
        if not (linear := re.fullmatch(rf"GEO=({_NUMBER_PATTERN})\*PV({_NUMBER_PATTERN})?", formula, re.IGNORECASE)):
            raise DataError(f"{path} has the calibration {formula}, which is not linear.\nCalibrate it with h5py.")
        missing = [
            calibration[attribute]
            for attribute in ("calibration_missing_data", "calibration_out_of_image")
            if attribute in calibration
        ]
        name, _, units = quantity.lower().rstrip("]").partition("_[")
        attrs = {"units": units.replace("dbz", "dBZ")} if units else {}
        array = _wrap_array(path, file[key]["image_data"], attrs, (missing, float(linear[1]), float(linear[2] or 0)))
        yield _build_frame(
            path,
            name if quantities.count(quantity) == 1 else f"{name}_{key}",
            time,
            array,
            _read_knmi_georeference(file),
        )


def _read_knmi_georeference(file: Any) -> crs.Georeference | None:
    """Return the georeference in meters. KNMI gives cell sizes, and often the Earth's radii, in kilometers."""
    grid = _read_attrs(file, "geographic")
    projection = _read_attrs(file, "geographic/map_projection").get("projection_proj4_params")
    if not projection or grid.get("geo_dim_pixel") != "KM,KM":
        return None
    width, height = 1000 * grid["geo_pixel_size_x"], 1000 * grid["geo_pixel_size_y"]
    transform = (width, 0, width * grid["geo_column_offset"], 0, height, height * grid["geo_row_offset"])
    return crs.Georeference(transform, crs.convert_radii_to_meters(projection).replace("+units=km", "+units=m"))


def _iter_odim_frames(path: Path, file: Any, time: np.datetime64 | None) -> Iterator[Frame]:
    root, where = _read_attrs(file, "what"), _read_attrs(file, "where")
    if root.get("object") in ("PVOL", "SCAN"):
        raise DataError(f"{path} holds polar radar scans, not a grid.\nGrid them first, with wradlib or Py-ART.")
    if "date" in root and "time" in root:
        time = np.datetime64(datetime.strptime(root["date"] + root["time"], "%Y%m%d%H%M%S"), "us")
    georeference = None
    if {"projdef", "UL_lon", "UL_lat", "xscale", "yscale"} <= where.keys() and "longlat" not in where["projdef"]:
        corner = crs.project_points(where["projdef"], where["UL_lon"], where["UL_lat"])
        if corner:
            georeference = crs.Georeference(
                (where["xscale"], 0, corner[0], 0, -where["yscale"], corner[1]), where["projdef"]
            )
    used_quantities = set()
    for array in (node for node in _list_arrays(file) if node.ndim == 2 and node.name.endswith("/data")):
        group = array.parent
        inherited = {} if "quality" in group.name else _read_attrs(group.parent, "what")
        what = inherited | _read_attrs(group, "what")
        group_path = group.name.strip("/").replace("/", "_")
        quantity = what.get("quantity", group_path)
        name = f"{quantity}_{group_path}" if quantity in used_quantities else quantity
        used_quantities.add(quantity)
        packing = ([what["nodata"]] if "nodata" in what else [], what.get("gain", 1), what.get("offset", 0))
        lazy_array = _wrap_array(
            path, array, {"units": _ODIM_UNITS[quantity]} if quantity in _ODIM_UNITS else {}, packing
        )
        if quantity in ("RATE", "ACRR") and "undetect" in what:
            undetected = lazy.unpack_values(np.array([what["undetect"]], array.dtype), *packing)
            lazy_array = lazy.FileBackedArray(
                lazy_array.shape, lazy_array.dtype, partial(_zero_undetected, lazy_array, undetected), lazy_array.attrs
            )
        yield _build_frame(path, name, time, lazy_array, georeference)


def _zero_undetected(rain: lazy.FileBackedArray, undetected: np.ndarray, key: Any) -> np.ndarray:
    """Read `rain[key]`, replacing the `undetected` value (scanned, but no echo) with zero."""
    values = rain[key]
    return np.where(values == undetected, 0, values)
