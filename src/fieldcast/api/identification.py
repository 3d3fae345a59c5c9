"""The result of `identify`."""

from dataclasses import dataclass, fields

import pandas as pd

from fieldcast.api.model import Model
from fieldcast.core.errors import format_list
from fieldcast.core.record import Record
from fieldcast.forecasters.starima.config import Orders
from fieldcast.identification.caveats import iter_caveats
from fieldcast.identification.descriptions import summarize_data
from fieldcast.identification.residual_diagnostics import ResidualAnalysis
from fieldcast.reporting.model_tables import build_residual_test_table
from fieldcast.reporting.tables import render_text

_MAX_REPR_ROWS = 16


@dataclass(frozen=True, eq=False, repr=False)
class Identification:
    """The result of `identify`, in workflow order. A table that is by variable has a `variable` column.

    Attributes
    ----------
    statistics
        Each variable's count, mean, standard deviation, extremes and missing fraction.
    location_statistics
        The same statistics at each location.
    correlations
        Correlations between the variables, after subtracting each location's mean.
    location_correlations
        A row for each pair of locations, from a sample of them if they are many.
    stationarity
        The ADF and KPSS tests, for each number of differences that was tried.
    correlogram
        The STACF and STPACF of the differenced series, with their 95% bands.
    candidates
        The orders that were compared. It is empty if `order` was given.
    coefficients
        The table of `Model.summary`.
    residual_tests
        Tests of whiteness, normality, nonlinearity and ARCH effects, each with a verdict.
    residual_correlogram
        The STACF of the residuals, with its 95% band.
    orders
        The orders of the fitted model.
    model
        The fitted model, ready to predict or save.
    notes
        Caveats that apply to the tables.
    """

    statistics: pd.DataFrame
    location_statistics: pd.DataFrame
    correlations: pd.DataFrame
    location_correlations: pd.DataFrame
    stationarity: pd.DataFrame
    correlogram: pd.DataFrame
    candidates: pd.DataFrame
    coefficients: pd.DataFrame
    residual_tests: pd.DataFrame
    residual_correlogram: pd.DataFrame
    orders: Orders
    model: Model
    notes: tuple[str, ...]

    @classmethod
    def from_analysis(cls, analysis: ResidualAnalysis, record: Record) -> "Identification":
        """Compute every table. `record` is the untransformed data that the model was fitted on.

        :meta private:
        """
        stationarity, diagnostics = analysis.build_stationarity_table(), analysis.build_diagnostic_tables()
        return cls(
            **summarize_data(record, analysis.model.schema),
            stationarity=stationarity,
            correlogram=diagnostics.correlogram,
            candidates=analysis.forecaster.get_order_table(),
            coefficients=analysis.model.summary(),
            residual_tests=diagnostics.residual_tests,
            residual_correlogram=diagnostics.residual_correlogram,
            orders=analysis.forecaster.orders,
            model=Model.from_fitted(analysis.model),
            notes=(*analysis.model.notes, *iter_caveats(analysis, record, stationarity)),
        )

    @property
    def d(self) -> int:
        """The differencing order."""
        return self.orders.d

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        """All the tables, by name."""
        return {field.name: getattr(self, field.name) for field in fields(self) if field.type is pd.DataFrame}

    def __repr__(self) -> str:
        title = f"<fieldcast identification: {self.model.name} {self.orders}, fitted on {self.model.period}>"
        tests = build_residual_test_table(self.residual_tests).truncate(_MAX_REPR_ROWS)
        return render_text([title, tests, *self.notes, f"Tables: {format_list(self.tables)}."])
