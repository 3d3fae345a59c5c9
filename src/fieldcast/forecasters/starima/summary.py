"""The warnings and the coefficient table of a fitted STARIMA model."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.special import ndtr

from fieldcast.core.errors import format_list
from fieldcast.core.record import Record
from fieldcast.forecasters.starima.config import Term
from fieldcast.forecasters.starima.estimation import Estimates
from fieldcast.forecasters.starima.garch import Garch
from fieldcast.forecasters.starima.structure import ModelStructure


def iter_fit_warnings(
    structure: ModelStructure, estimates: Estimates, record: Record, is_penalty_expected: bool, has_timed_out: bool
) -> Iterator[str]:
    """Yield warnings about a fit. A penalty is reported only if not `is_penalty_expected`."""
    geometry, orders, series_statistics = record.geometry, structure.orders, structure.series_statistics
    if has_timed_out:
        yield (
            "time_budget ended the estimation before it converged, so the coefficients and their standard errors "
            "are approximate and may vary between runs. Increase time_budget, or use an order with fewer terms."
        )
    if max(estimates.radii["ar"], estimates.radii["seasonal_ar"]) >= 1:
        yield "The estimates were not stationary and have been damped. Consider increasing d by 1."
    elif max(estimates.radii.values()) >= 1:
        yield "The estimates were not invertible and have been damped. Consider decreasing d by 1."
    elif estimates.is_penalized.any() and not is_penalty_expected:
        yield (
            "The estimates were unstable or weakly identified, so they are penalised, as marked in the summary. "
            "Their standard errors and p-values are approximate."
        )
    if structure.matrices and (isolated := geometry.mask & (np.diff(structure.matrices[0].indptr) == 0)).any():
        names = format_list(geometry.get_labels(np.flatnonzero(isolated)), 5)
        yield f"Locations without a neighbour are forecast from their own history only: {names}."
    targets = slice(record.n_targets)
    if not geometry.is_grid and (is_constant := geometry.mask & ~structure.is_varying[targets].any(axis=0)).any():
        names = format_list(geometry.get_labels(np.flatnonzero(is_constant)), 5)
        quantity = "differences" if orders.differencing_steps else "values"
        yield f"Stations with constant {quantity} are excluded from the estimation: {names}."
    mean_magnitudes = np.abs(series_statistics.means[targets]).mean(axis=1)
    if np.any(mean_magnitudes > series_statistics.ranges[targets].mean(axis=1) / 4):
        yield "The model has no constant, but the data's mean is far from 0. Set constant=True, or climatology=True."
    if record.roles.covariates and not orders.cross:
        yield f"Order {orders} has no cross terms, so it does not use {format_list(record.roles.covariates)}."


def build_coefficient_table(
    terms: list[Term], names: tuple[str, ...], estimates: Estimates, garch: Garch | None, locations: np.ndarray
) -> pd.DataFrame:
    """Return a row for each variable, location and term. `locations` is [-1] if pooled.

    MA coefficients have the sign convention of the papers, in which MA terms are subtracted.
    """
    equation_count = len(estimates.coefficients)
    signs = np.array([-1 if term.kind.endswith("ma") else 1 for term in terms])
    values, errors = signs * estimates.coefficients + 0.0, estimates.std_errors
    is_penalized = np.broadcast_to(estimates.is_penalized[..., None], values.shape)
    if garch is not None:
        terms = [*terms, Term("arch", 1, 0, 0), Term("garch", 1, 0, 0)]
        values = np.dstack([values, garch.alpha, garch.beta])
        errors = np.dstack([errors, garch.alpha_error, garch.beta_error])
        is_penalized = np.dstack([is_penalized, np.zeros((*values.shape[:2], 2), bool)])
    variable_index, location_index, term_index = (
        indices.ravel() for indices in np.indices((equation_count, len(locations), len(terms)))
    )
    cells = variable_index, locations[location_index], term_index
    table = pd.DataFrame(terms, columns=["term", "lag", "spatial_lag", "source"])
    table = table.iloc[term_index].reset_index(drop=True)
    sources = table.pop("source").to_numpy(int)
    is_known = table["term"] == "known"
    source_index = np.where(is_known, equation_count + sources, (variable_index + sources) % equation_count)
    return table.assign(
        variable=np.array(names)[variable_index],
        source=np.array(names)[source_index],
        location=locations[location_index],
        estimate=values[cells],
        std_error=errors[cells],
        p_value=2 * ndtr(-np.abs(values[cells] / errors[cells])),
        penalised=is_penalized[cells],
    )
