"""Physical constraints: inference and validation of bounds, and conservation of area-weighted totals."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from fieldcast.core.errors import DataError
from fieldcast.core.record import Record
from fieldcast.io import units
from fieldcast.io.variable_types import join_variable_names

_NONNEGATIVE_NAMES = re.compile(
    r"precip|\brain|snow|runoff|discharge|humidity|moisture|concentration|mixing ratio|fraction|cover|speed|depth"
    r"|thickness|amount|\bcounts?\b|number of|\b(tp|pr|prcp|prate|rh|hurs|huss|tcc|pm ?(10|2 ?5)|no2|so2|o3)\b"
)
_FRACTION_NAMES = re.compile(r"humidity|fraction|cover|\b(rh|hurs|tcc)\b|ice concentration")
_SIGNED_NAMES = re.compile(r"anomal|difference|change|tendency|departure|index|\btemp(erature)?\b")
_CONCENTRATION_UNITS = re.compile(r"[uµμnm]?gm-3|pp[mb]v?")
_PACKING_TOLERANCE = 1e-3
"""The fraction of the range by which packing errors can exceed a bound."""

_BOUNDS_TOLERANCE = 0.05
"""The fraction of the range by which values may exceed user bounds. Analyzed humidity exceeds 100%."""


def infer_bounds(
    name: str, attrs: Mapping[str, Any], low: float, high: float, zero_fraction: float
) -> tuple[float, float]:
    """Infer a variable's physical bounds from its metadata, its observed range and its `zero_fraction`.

    `low >= 0` is not sufficient, since it also holds for summer temperatures in Celsius. The variable must also be
    named as a nonnegative quantity, or have a point mass at zero, as precipitation and counts do.
    """
    description = join_variable_names(name, attrs)
    unit = units.normalize_units(attrs.get("units", ""))
    has_nonnegative_name = bool(_NONNEGATIVE_NAMES.search(description))
    has_mass_at_zero = zero_fraction >= 0.02
    is_nonnegative = has_nonnegative_name or has_mass_at_zero or _CONCENTRATION_UNITS.fullmatch(unit)
    # Radar precipitation has spurious negative values.
    tolerance = _BOUNDS_TOLERANCE if has_nonnegative_name and has_mass_at_zero else _PACKING_TOLERANCE
    if (
        not is_nonnegative
        or _SIGNED_NAMES.search(description)
        or unit in units.TEMPERATURE_UNITS
        or low < -tolerance * high
    ):
        return -np.inf, np.inf
    full_scale = {"%": 100.0, "1": 1.0, "(0-1)": 1.0, "0-1": 1.0, "fraction": 1.0}.get(unit)
    if full_scale and _FRACTION_NAMES.search(description) and high <= full_scale * (1 + _PACKING_TOLERANCE):
        return 0.0, full_scale
    return 0.0, np.inf


def check_bounds(name: str, bounds: tuple[float, float], low: float, high: float) -> None:
    """Raise `DataError` if the range `low` to `high` clearly exceeds `bounds`, as with mismatched units."""
    tolerance = _BOUNDS_TOLERANCE * (high - low) + 1e-6 * max(abs(low), abs(high))
    if low < bounds[0] - tolerance or high > bounds[1] + tolerance:
        raise DataError(
            f"{name} runs from {low:g} to {high:g}, well outside its bounds of {bounds[0]:g} to {bounds[1]:g}.\n"
            "Specify `bounds` in the data's units, widen them, or mask the invalid values."
        )


def compute_last_totals(
    record: Record, origins: np.ndarray, target: int, weights: np.ndarray, mean_field: np.ndarray, lookback_steps: int
) -> np.ndarray:
    """Compute the weighted total of `target` before each origin, looking back at most `lookback_steps`.

    `weights` is zero at masked locations. A partial field gives a biased total, so the latest complete step is used. If
    no step is complete, each cell contributes its latest value, or else its `mean_field` value.
    """
    cells = np.flatnonzero(weights)
    fields = np.full((len(origins), len(cells)), np.nan)
    pending = np.arange(len(origins))
    for lag in range(1, lookback_steps + 1):
        values = record.read(origins[pending] - lag)[:, target, cells]
        is_complete = ~np.isnan(values).any(axis=1)
        fields[pending] = np.where(is_complete[:, None] | np.isnan(fields[pending]), values, fields[pending])
        if not len(pending := pending[~is_complete]):
            break
    return np.where(np.isnan(fields), mean_field[cells], fields) @ weights[cells]


def project_to_totals(
    fields: np.ndarray, weights: np.ndarray, totals: np.ndarray, low: float, high: float
) -> np.ndarray:
    """Project `fields`, (..., cell), onto the fields within [`low`, `high`] that have the weighted `totals`.

    The weighted least-squares solution is the field plus a constant, clipped. The constant is found exactly by
    iterative variable fixing (Bitran and Hax, 1981): cells on the side with the larger violation stay at their bound.
    If a total is infeasible, the closest feasible field is returned.
    """
    result = fields.reshape(-1, len(weights)).astype(float)
    totals = np.broadcast_to(totals, fields.shape[:-1]).ravel()
    is_free, rows = np.ones(result.shape, bool), np.arange(len(result))
    while len(rows):
        values, is_movable = result[rows], is_free[rows]
        values += is_movable * ((totals[rows] - values @ weights) / (is_movable @ weights).clip(min=1e-30))[:, None]
        clipped = values.clip(low, high)
        excess = values - clipped
        is_fixed = (np.abs(excess) > 0) & (np.sign(excess) * (excess @ weights)[:, None] >= 0)
        result[rows], is_free[rows] = np.where(is_fixed, clipped, values), is_movable & ~is_fixed
        rows = rows[is_fixed.any(axis=1)]
    return result.reshape(fields.shape)
