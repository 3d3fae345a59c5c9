"""Alignment of reads with the storage chunks of a lazily opened Dataset."""

from collections.abc import Sequence
from itertools import pairwise
from math import ceil

import numpy as np
import xarray as xr

from fieldcast.core import limits

_MAX_CHUNK_VALUES = 2**25
"""Larger chunks are read in parts, each of which decodes the entire chunk."""


def compute_chunk_edges(
    fields: Sequence[xr.DataArray], clip_count: int, step_count: int, frame_size: int
) -> np.ndarray:
    """Return the first row of each read block, followed by the row count.

    Blocks are aligned with the chunks of the most coarsely chunked field. Small chunks are merged, since every read has
    an overhead of about a millisecond. Short clips are never split.
    """
    max_steps, min_steps = max(1, _MAX_CHUNK_VALUES // frame_size), max(1, limits.BLOCK_VALUES // frame_size)
    if clip_count > 1 and step_count <= min_steps:
        return np.append(np.arange(0, clip_count, min_steps // step_count), clip_count) * step_count
    storage_starts = min((_get_storage_chunk_starts(field) for field in fields), key=len)
    storage_starts = storage_starts[:: max(1, min_steps * len(storage_starts) // step_count)].tolist()
    starts = [
        np.arange(start, stop, ceil((stop - start) / ceil((stop - start) / max_steps)))
        for start, stop in pairwise([*storage_starts, step_count])
    ]
    return np.append(step_count * np.arange(clip_count)[:, None] + np.concatenate(starts), clip_count * step_count)


def _get_storage_chunk_starts(field: xr.DataArray) -> np.ndarray:
    """Return the first step of each Dask chunk, or of each file chunk if `field` does not use Dask."""
    if lengths := field.variable.chunksizes.get("time"):
        return np.cumsum([0, *lengths[:-1]])
    return np.arange(0, field.sizes["time"], field.encoding.get("preferred_chunks", {}).get("time", 1))
