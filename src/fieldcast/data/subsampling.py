"""Selection of a record's most recent steps, or of a sample of its chunks."""

from math import prod

import numpy as np

from fieldcast.core import limits
from fieldcast.core.record import Record
from fieldcast.core.sampling import sample_stratified


def select_latest_steps(record: Record, max_values: int, min_steps: int) -> Record:
    """Select the last steps that hold about `max_values` values, and at least `min_steps` steps."""
    step_count = max(min_steps, max_values // prod(record.frame_shape))
    return record.select_steps(np.arange(len(record.time_indices)) >= len(record.time_indices) - step_count)


def read_latest_target(record: Record, min_steps: int) -> np.ndarray:
    """Return the latest steps of the first target, with shape (step, location).

    It reads as many steps as fit in `limits.SAMPLE_VALUES`, and at least `min_steps`.
    """
    time_indices = select_latest_steps(record, limits.SAMPLE_VALUES, min_steps).time_indices
    return np.concatenate([record.read(batch)[:, 0] for batch in record.iter_batches(time_indices)])


def sample_chunks(record: Record, chunk_count: int, min_steps: int = 0) -> Record:
    """Select a stratified sample of an out-of-core record's chunks, plus its first and last chunk.

    The sample has `chunk_count` chunks, or more if needed to reach `min_steps`. The record is returned unchanged if it
    fits in memory, or if the sample would exceed half of its chunks.
    """
    if not record.is_out_of_core:
        return record
    chunk_indices = record.get_chunk_indices(record.time_indices)
    unique_chunks = np.unique(chunk_indices)
    sample_size = max(chunk_count, min_steps * len(unique_chunks) // len(chunk_indices))
    if 2 * sample_size > len(unique_chunks):
        return record
    selected = [*sample_stratified(unique_chunks, sample_size), chunk_indices[0], chunk_indices[-1]]
    return record.select_steps(np.isin(chunk_indices, selected))


def filter_origins_by_chunk(record: Record, origins: np.ndarray, chunk_count: int) -> np.ndarray:
    """Return the `origins` within a sample of `chunk_count` chunks, so that their windows share reads.

    All are returned if `record` is in memory, or if fewer than `chunk_count` would remain.
    """
    if not record.is_out_of_core:
        return origins
    selected = origins[np.isin(origins - 1, sample_chunks(record, chunk_count).time_indices)]
    return selected if len(selected) >= chunk_count else origins
