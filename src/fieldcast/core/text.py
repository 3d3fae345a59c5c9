"""Decoding and normalization of input text, and formatting of numbers."""

import logging
import math
import unicodedata

from fieldcast.core.errors import FileError

_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_32", "cp1252"]
"""Tables have too little text to distinguish code pages, so only the most common one is tried."""


def convert_to_utf8(label: str, content: bytes, remedy: str, encoding: str | None = None) -> bytes:
    """Convert `content` to UTF-8, detecting its encoding unless `encoding` is set.

    `label` names the file in errors and warnings, and `remedy` is appended to them.
    """
    from charset_normalizer import from_bytes

    # Tables are not prose: a one-byte sample disables the language heuristics, so the first valid encoding wins.
    encodings = [encoding] if encoding else _ENCODINGS
    match = from_bytes(content, steps=1, chunk_size=1, threshold=10, cp_isolation=encodings).best()
    if match is None:
        raise FileError(f"{label} is not text in {encoding or 'a common encoding'}.\n{remedy}")
    if match.encoding == "cp1252" and not encoding:
        logging.getLogger("fieldcast").warning("%s is read as cp1252, so its names may look wrong. %s", label, remedy)
    return content if match.encoding in ("ascii", "utf_8") and not match.bom else str(match).encode()


def format_count(count: int, noun: str) -> str:
    """Format `count` with `noun`, pluralized unless `count` is 1."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def format_number(value: float | None) -> str:
    """Format `value` to four significant digits, or as an integer if it has more. None and NaN give ""."""
    if value is None or math.isnan(value):
        return ""
    if 999.95 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value:z#.4g}"


def format_p_value(p_value: float | None, *, is_labeled: bool = False) -> str:
    """Format `p_value` to three decimals, as in "0.020", or "p=0.020" if `is_labeled`. None and NaN give ""."""
    if p_value is None or math.isnan(p_value):
        return ""
    if p_value < 0.001:
        return "p<0.001" if is_labeled else "<0.001"
    return f"p={p_value:.3f}" if is_labeled else f"{p_value:.3f}"


def normalize_text(text: str) -> str:
    """Normalize `text` to NFC, and strip surrounding whitespace and invisible characters."""
    return unicodedata.normalize("NFC", text).strip().strip("\0\ufeff\u200b")
