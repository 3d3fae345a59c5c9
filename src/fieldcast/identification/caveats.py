"""The caveats that accompany the tables of `identify`."""

from collections.abc import Iterator

import pandas as pd

from fieldcast.core.errors import format_list
from fieldcast.core.record import Record
from fieldcast.forecasters.starima.diagnostics.descriptive import has_nonzero_mean
from fieldcast.forecasters.starima.diagnostics.stationarity import MIN_TEST_STEPS
from fieldcast.identification.residual_diagnostics import ResidualAnalysis

_MAX_LISTED_NAMES = 8


def iter_caveats(analysis: ResidualAnalysis, record: Record, stationarity: pd.DataFrame) -> Iterator[str]:
    """Yield a sentence for each way in which `analysis` departs from `record` or from the `stationarity` tests."""
    if len(analysis.record.time_indices) < len(record.time_indices):
        yield f"The STACF, the STPACF and the tests are of the last {len(analysis.record.time_indices):,} steps."
    centered = [name for index, name in enumerate(analysis.targets) if has_nonzero_mean(analysis.series[:, index])]
    if centered:
        names = format_list(centered, _MAX_LISTED_NAMES)
        yield f"For the STACF and STPACF of {names}, each location's mean was removed: it is not near 0."
    suggested_orders = stationarity.groupby("variable", sort=False)["differences"].max()
    if untested := [name for name in analysis.targets if name not in suggested_orders]:
        names = format_list(untested, _MAX_LISTED_NAMES)
        yield f"Stationarity is not tested for {names}: it requires {MIN_TEST_STEPS} varying steps."
    fitted_order = analysis.forecaster.orders.d
    for suggested_order, variables in suggested_orders[suggested_orders != fitted_order].groupby(suggested_orders):
        names = format_list(variables.index, _MAX_LISTED_NAMES)
        yield f"The model has d = {fitted_order}, but the tests suggest {suggested_order} for {names}."
    if analysis.is_classical:
        yield "The classical bands and tests reject too often if the locations are correlated."
