"""Size limits for tables."""

from fieldcast.core.errors import DataError

MAX_BYTES = 2**32
# Real tables compress 3 to 100 times. Small files can exceed that, so the ratio applies above RATIO_EXEMPT_BYTES.
MAX_COMPRESSION_RATIO = 300
RATIO_EXEMPT_BYTES = 2**26
MAX_COLUMNS = 100_000
MAX_PREAMBLE_ROWS = 500
MAX_SHEET_CELLS = 2 * 10**8
MAX_VALUES = 10**9


def compute_max_uncompressed_bytes(compressed_bytes: int) -> int:
    """Return the maximum uncompressed size allowed for a file of `compressed_bytes`."""
    return min(MAX_BYTES, max(RATIO_EXEMPT_BYTES, MAX_COMPRESSION_RATIO * compressed_bytes))


def check_limit(label: str, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise DataError(f"{label} has more than {limit:,} {unit}, which is the limit.\nCheck it, or pass a part of it.")
