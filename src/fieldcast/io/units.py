"""Normalize and compare unit strings."""

import re

_UNIT_PATTERNS = {
    "k": r"(deg(rees?)?)?(k|kelvins?)",
    "degc": r"(deg(rees?)?|°)?(c|celsius)",
    "degf": r"(deg(rees?)?|°)?(f|fahrenheit)",
    "%": r"percent",
}
_SYMBOL_PATTERNS = {
    "m": r"met(re|er)s?",
    "mm": r"millimet(re|er)s?",
    "cm": r"centimet(re|er)s?",
    "km": r"kilomet(re|er)s?",
    "s": r"sec(ond)?s?",
    "h": r"h(ou)?rs?",
}
TEMPERATURE_UNITS = ("k", "degc", "degf")


def normalize_units(units: object) -> str:
    """Return a canonical spelling, identical for `m s**-1`, `meters per second` and `m/s`, or for `K` and `degK`."""
    text = re.sub(r"[\s_]per[\s_](?!cent)", "/", str(units).lower())
    for symbol, word in _SYMBOL_PATTERNS.items():
        text = re.sub(rf"(?<![a-z]){word}(?![a-z])", symbol, text)
    text = re.sub(r"[\s_*^.]", "", text)
    text = re.sub(r"/([a-z]+)(\d?)", lambda match: f"{match[1]}-{match[2] or 1}", text)
    return next((name for name, pattern in _UNIT_PATTERNS.items() if re.fullmatch(pattern, text)), text)


def has_unit_conflict(first: object, second: object) -> bool:
    """Return whether both units are specified and differ after normalization."""
    return bool(first and second) and normalize_units(first) != normalize_units(second)
