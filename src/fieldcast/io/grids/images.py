"""Readers of GeoTIFF stacks, videos and image directories."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from fieldcast.core.errors import DataError, FileError
from fieldcast.core.optional import import_optional
from fieldcast.io.grids import filename_parsing, lazy
from fieldcast.io.grids.crs import Georeference
from fieldcast.io.grids.formats import LabeledDataset, suppress_reader_warnings, wrap_read_errors
from fieldcast.io.grids.frames import Frame, assemble_frames, format_source_label, stack_frames
from fieldcast.io.options import GridOptions
from fieldcast.io.overwrite import MODEL_ATTRIBUTE, make_mixed_forecast_error

_CHANNEL_NAMES = {2: ["grey", "alpha"], 3: ["red", "green", "blue"], 4: ["red", "green", "blue", "alpha"]}
_GRAYSCALE_DTYPES = {"1": "uint8", "L": "uint8", "I;16": "uint16", "I;16B": "uint16", "I": "int32", "F": "float32"}


def open_geotiffs(paths: list[Path], options: GridOptions) -> Iterator[LabeledDataset]:
    """Open GeoTIFF stacks with one file or one band per date."""
    rasterio = import_optional("rasterio", "geotiff", "Reading GeoTIFF")
    paths = sorted(paths, key=filename_parsing.get_natural_sort_key)
    parsed_names = filename_parsing.parse_file_dates(paths, options.date_pattern)
    series = [options.variable_name or name or "value" for name in filename_parsing.infer_variable_names(parsed_names)]
    frames: list[Frame] = []
    forecasts = []
    with rasterio.Env(), suppress_reader_warnings():
        for path, (time, _), name in zip(paths, parsed_names, series, strict=True):
            with wrap_read_errors(path), rasterio.open(path, driver="GTiff") as file:
                bands_are_steps = options.start is not None and time is None and series.count(name) == 1
                bands = _identify_bands(
                    file, name, time, options, bands_are_steps=bands_are_steps, is_only_series=len(set(series)) == 1
                )
                frames += _iter_band_frames(path, file, bands)
                if MODEL_ATTRIBUTE in file.tags():
                    forecasts.append(path)
    if 0 < len(forecasts) < len(paths):
        raise make_mixed_forecast_error(forecasts[0])
    return assemble_frames(frames)


def open_videos(paths: list[Path], options: GridOptions) -> list[LabeledDataset]:
    """Open one video as a time series, or several as clips."""
    paths = sorted(paths, key=filename_parsing.get_natural_sort_key)
    return [_stack_clips({path: _open_video(path) for path in paths}, options)]


def open_images(paths: list[Path], options: GridOptions) -> list[LabeledDataset]:
    """Open dated images as a time series, and undated ones as one clip per directory or multi-page file."""
    paths = sorted(paths, key=filename_parsing.get_natural_sort_key)
    name = options.variable_name or "value"
    parsed_names = filename_parsing.parse_file_dates(paths, options.date_pattern, allow_year_only=False)
    files = [list(_iter_pages(path, name, parsed.time)) for path, parsed in zip(paths, parsed_names, strict=True)]
    frames = [frame for pages in files for frame in pages]
    if len(frames) == len(paths) and all(frame.time is not None for frame in frames):
        return [(source, _label_channels(part)) for source, part in assemble_frames(frames)]
    if len(frames) == len(paths) < 2 * sum(frame.time is not None for frame in frames):
        undated = next(frame.path for frame in frames if frame.time is None)
        raise DataError(f"{undated} has no date in its name, unlike most images.\nRename or remove it.")
    clips: dict[Path, list[Frame]] = defaultdict(list)
    for path, pages in zip(paths, files, strict=True):
        clips[path if len(pages) > 1 else path.parent] += pages
    return [_stack_clips({path: stack_frames(pages) for path, pages in clips.items()}, options)]


def _identify_bands(
    file: Any,
    series: str,
    time: np.datetime64 | None,
    options: GridOptions,
    *,
    bands_are_steps: bool,
    is_only_series: bool,
) -> list[tuple[str, np.datetime64 | None]]:
    """Return the variable name and date of each band. If `bands_are_steps`, unlabeled bands are time steps."""
    descriptions = [text or "" for text in file.descriptions]
    parsed_names = filename_parsing.parse_dates(descriptions, options.date_pattern)
    if all(parsed.time is not None for parsed in parsed_names) and (file.count > 1 or time is None):
        variables = [name.lstrip("0123456789_") for name in filename_parsing.infer_variable_names(parsed_names)]
        if len({parsed.time for parsed in parsed_names}) == file.count:  # R writes X2020.01.31
            variables = [variables[0] if len(set(variables)) == 1 and len(variables[0]) > 1 else series] * file.count
        return [(name or series, parsed.time) for name, parsed in zip(variables, parsed_names, strict=True)]
    if file.count == 1:
        use_description = descriptions[0] and is_only_series and parsed_names[0].time is None
        return [(descriptions[0] if use_description else series, time)]
    if bands_are_steps and len(set(filename_parsing.infer_variable_names(parsed_names))) == 1:
        return [(series, None)] * file.count
    band_names = [
        text if text and descriptions.count(text) == 1 else f"band_{band}" for band, text in enumerate(descriptions, 1)
    ]
    return [(name if is_only_series else f"{series}_{name}", time) for name in band_names]


def _iter_band_frames(path: Path, file: Any, bands: list[tuple[str, np.datetime64 | None]]) -> Iterator[Frame]:
    if file.subdatasets:
        raise FileError(f"{path} has {len(file.subdatasets)} pages.\nSave them as bands, or as one file each.")
    lazy.check_size(path, file.shape, file.dtypes[0], 2**36)
    crs, georeference = file.crs, None
    if crs or not file.transform.is_identity:
        units = None
        if crs:
            units = "degrees" if crs.is_geographic else crs.linear_units.replace("metre", "m")
        georeference = Georeference(tuple(file.transform)[:6], crs.to_wkt() if crs else None, units)
    dtype, file_units = lazy.get_unpacked_dtype(file.dtypes[0]), file.tags().get("units")
    band_metadata = zip(bands, file.units, file.scales, file.offsets, strict=True)
    for band, ((name, time), unit, scale, offset) in enumerate(band_metadata, 1):
        unit = unit or file.tags(band).get("units") or file_units
        load = partial(_read_band, path.absolute(), band, scale, offset)
        yield Frame(
            path, name, time, load, file.shape, dtype, georeference=georeference, attrs={"units": unit} if unit else {}
        )


def _read_band(path: Path, band: int, scale: float, offset: float) -> np.ndarray:
    import rasterio

    with wrap_read_errors(path), suppress_reader_warnings(), rasterio.open(path, driver="GTiff") as file:
        raw = file.read(band, masked=True)
    values = lazy.unpack_values(raw.data, (), scale, offset)
    values[np.ma.getmaskarray(raw)] = np.nan
    return values


def _stack_clips(clips: dict[Path, xr.DataArray], options: GridOptions) -> LabeledDataset:
    (first, values), *others = clips.items()
    for path, clip in others:
        if clip.sizes != values.sizes:
            raise DataError(
                f"{first} and {path} are clips of different shapes, {dict(values.sizes)} and {dict(clip.sizes)}.\n"
                "Cut them to one length and size, or read one."
            )
    if others:
        labels = [path.name for path in clips]
        labels = labels if len(set(labels)) == len(labels) else [str(path) for path in clips]
        variable = xr.Variable.concat([clip.variable for clip in clips.values()], "sample")
        values = xr.DataArray(variable, {"sample": labels})
    return format_source_label(list(clips)), _label_channels(values.to_dataset(name=options.variable_name or "value"))


def _label_channels(part: xr.Dataset) -> xr.Dataset:
    return part.assign_coords(channel=_CHANNEL_NAMES[part.sizes["channel"]]) if "channel" in part.dims else part


def _iter_pages(path: Path, name: str, time: np.datetime64 | None) -> Iterator[Frame]:
    from PIL import Image

    with wrap_read_errors(path), Image.open(path) as image:
        mode = image.mode if image.mode in (*_GRAYSCALE_DTYPES, "LA", "RGBA") else "RGB"
        count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)  # MPO previews are not steps
        size = (image.height, image.width)
    shape, dims = (size, ("y", "x")) if mode in _GRAYSCALE_DTYPES else ((len(mode), *size), ("channel", "y", "x"))
    for page in range(count):
        load = partial(_read_page, path.absolute(), page, mode)
        yield Frame(path, name, time, load, shape, np.dtype(_GRAYSCALE_DTYPES.get(mode, "uint8")), dims)


def _read_page(path: Path, page: int, mode: str) -> np.ndarray:
    from PIL import Image

    with wrap_read_errors(path), Image.open(path) as image:
        image.seek(page)
        values = np.asarray(image if image.mode == mode else image.convert(mode))
    return values if values.ndim == 2 else values.transpose(2, 0, 1)


def _open_video(path: Path) -> xr.DataArray:
    """Open a video lazily. Frames are counted from packets, because the header's count is often absent or wrong."""
    av = import_optional("av", "video", "Reading video")
    with wrap_read_errors(path), path.open("rb") as file, av.open(file) as container:
        if not container.streams.video:
            raise FileError(f"Cannot read {path}: it has no video stream.\nGive a video file.")
        stream = container.streams.video[0]
        shape, declared_count = (3, stream.cctx.height, stream.cctx.width), stream.frames
        packets = [(packet.pts, packet.is_discard) for packet in container.demux(stream) if packet.size]
    timestamps = [timestamp for timestamp, discarded in packets if not discarded]
    if not timestamps:
        raise FileError(f"Cannot read {path}: it has no frames.\nIf it is truncated, download or copy it again.")
    lazy.check_size(path, (len(timestamps), *shape), np.uint8)
    timestamps = sorted(timestamps) if None not in timestamps else [None] * len(timestamps)
    gaps = np.diff(timestamps) if timestamps[0] is not None else ()
    if len(packets) < declared_count or (len(gaps) and np.max(gaps) > 1.5 * np.median(gaps)):
        logging.getLogger("fieldcast").warning(
            "%s lacks frames or varies its frame rate; its %d frames are taken as even steps.", path, len(timestamps)
        )
    batch_size = max(1, lazy.BLOCK_BYTES // int(np.prod(shape)))
    batches = {first: timestamps[first : first + batch_size] for first in range(0, len(timestamps), batch_size)}
    loads = [partial(_decode_video_frames, path.absolute(), first, batch) for first, batch in batches.items()]
    values = lazy.build_block_array(loads, [len(batch) for batch in batches.values()], shape, np.uint8)
    return xr.DataArray(values, dims=("time", "channel", "y", "x"))


def _decode_video_frames(path: Path, start_index: int, timestamps: list[int | None]) -> np.ndarray:
    """Decode the frames at `timestamps` from the preceding key frame, or from the start if seeking misses any."""
    import av

    for seek in (True, False) if start_index and timestamps[0] is not None else (False,):
        with wrap_read_errors(path), path.open("rb") as file, av.open(file, "r") as container:
            stream = container.streams.video[0]
            if seek:
                container.seek(timestamps[0] or 0, stream=stream)
                requested = set(timestamps)
                decoded = islice(
                    (frame for frame in container.decode(stream) if frame.pts in requested), len(timestamps)
                )
            else:
                decoded = islice(container.decode(stream), start_index, start_index + len(timestamps))
            frames = [frame.to_ndarray(format="rgb24").transpose(2, 0, 1) for frame in decoded]
        if len(frames) == len(timestamps):
            return np.stack(frames)
    raise FileError(
        f"Cannot read {path}: frame {start_index + len(frames)} does not decode.\nDownload or copy it again."
    )
