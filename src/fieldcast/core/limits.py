"""Memory limits, counted in array values.

Import this module and read `limits.CHUNK_VALUES` at the point of use, so that a test can lower a limit for the entire
package by patching one attribute.
"""

CHUNK_VALUES = 2**23
"""The number of values per batch of a streaming pass. It changes results only by rounding."""

SAMPLE_VALUES = 2**23
"""The scale of the subsamples from which a large record's hyperparameters and statistics are estimated."""

MEMORY_VALUES = 2**27
"""The maximum number of values held in memory instead of being reread or recomputed (512 MiB)."""

BLOCK_VALUES = 2**20
"""The approximate number of values per read from an out-of-core record."""

BUFFER_VALUES = 2**26
"""The capacity of a cache of blocks or rows (256 MiB)."""

LARGE_RECORD_VALUES = 2**24
"""A record with more values gets one rolling fold instead of several, and is refitted on its latest steps only."""
