"""The correlograms and tests of a fitted model of the STARIMA family."""

from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import numpy as np
import pandas as pd
from pydantic import Field

from fieldcast.core.config import Settings
from fieldcast.core.record import Record
from fieldcast.data.subsampling import select_latest_steps
from fieldcast.evaluation.significance import SIGNIFICANCE_LEVEL
from fieldcast.forecasters.starima.diagnostics.correlogram import (
    Correlogram,
    LagProducts,
    WeightMatrices,
    compute_stacf,
    compute_stpacf,
)
from fieldcast.forecasters.starima.diagnostics.descriptive import (
    describe_columns,
    has_nonzero_mean,
)
from fieldcast.forecasters.starima.diagnostics.residuals import (
    ARCH_LAGS,
    ChiSquaredResult,
    run_arch_test,
    run_classical_whiteness_test,
    run_nonlinearity_test,
    run_normality_test,
    run_whiteness_test,
)
from fieldcast.forecasters.starima.diagnostics.stationarity import StationarityResult, run_stationarity_tests
from fieldcast.forecasters.starima.models import SpaceTimeArima
from fieldcast.identification.descriptions import concatenate_by_variable
from fieldcast.inference.model import FittedModel
from fieldcast.spatial.weights import build_spatial_weights, get_max_spatial_order

_MAX_TESTED_VALUES = 2**25
_MIN_TESTED_STEPS = 128
_MAX_LAGS = 100
_SPATIAL_LAGS = 2

_VERDICTS = {  # (if the test does not reject, if it rejects)
    "whiteness": ("No autocorrelation is left.", "Autocorrelation is left: try a higher order, or a seasonal one."),
    "normality": ("Normality is not rejected.", "The residuals are not normal, so intervals are approximate."),
    "nonlinearity": ("No nonlinearity is detected.", "Nonlinearity is detected: try gstarima-mlp."),
    "arch": ("No ARCH effects are detected.", "ARCH effects are detected: try --garch."),
}
_ARCH_WITH_GARCH_VERDICT = "ARCH effects remain after GARCH, so intervals are approximate."
_UNTESTED_VERDICT = "There are too few residuals or lags for this test."


class DiagnosticTests(Settings):
    """The options of the correlograms and residual tests."""

    lags: int | None = Field(ge=1, le=_MAX_LAGS)
    classical: bool


@dataclass(frozen=True, eq=False)
class DiagnosticTables:
    """The correlogram of the series, and the tests and correlogram of the residuals. Each has a `variable` column."""

    correlogram: pd.DataFrame
    residual_tests: pd.DataFrame
    residual_correlogram: pd.DataFrame


@dataclass(frozen=True, eq=False)
class ResidualAnalysis:
    """A fitted model with its transformed inputs and residuals at the latest steps.

    Arrays are (step, target, location).
    """

    model: FittedModel
    forecaster: SpaceTimeArima
    record: Record
    time_indices: np.ndarray  # the record's, plus enough missing steps in each gap that no lag spans it
    series: np.ndarray  # differenced
    residuals: np.ndarray
    matrices: WeightMatrices
    lags: int
    is_classical: bool

    @classmethod
    def from_model(cls, model: FittedModel, record: Record, diagnostic_tests: DiagnosticTests) -> "ResidualAnalysis":
        forecaster = model.forecaster.baseline or model.forecaster.forecaster
        assert isinstance(forecaster, SpaceTimeArima)
        record = model.forecaster.transform(
            select_latest_steps(record, _MAX_TESTED_VALUES, _MIN_TESTED_STEPS + 2 * forecaster.min_history)
        )
        orders = forecaster.orders
        seasonal_lags = orders.season + 2 if orders.season < _MAX_LAGS else 0
        default_lags = max(10, 2 * (len(orders.ar) + len(orders.ma)), seasonal_lags)
        lags = diagnostic_tests.lags or max(1, min(default_lags, record.span // 4, _MAX_LAGS))
        time_indices = np.unique(record.time_indices[:, None] + np.arange(max(lags, ARCH_LAGS) + 1))
        time_indices = time_indices[time_indices <= record.time_indices[-1]]
        series = np.ascontiguousarray(orders.difference_record(record).read(time_indices)[:, : record.n_targets])
        residuals = _compute_residuals(forecaster, record, time_indices)
        matrices = _build_weight_matrices(forecaster, record, series[:, 0])
        return cls(
            model, forecaster, record, time_indices, series, residuals, matrices, lags, diagnostic_tests.classical
        )

    @property
    def targets(self) -> tuple[str, ...]:
        return self.record.roles.targets

    def build_diagnostic_tables(self, max_targets: int | None = None) -> DiagnosticTables:
        """Compute the correlograms and the residual tests of the first `max_targets` targets, by default all."""
        correlograms, tests, residual_correlograms = {}, {}, {}
        for target, name in enumerate(self.targets[:max_targets]):
            correlograms[name] = self._build_correlogram_table(target)
            tests[name], residual_correlograms[name] = self._run_residual_tests(target)
        return DiagnosticTables(*map(concatenate_by_variable, (correlograms, tests, residual_correlograms)))

    def build_stationarity_table(self) -> pd.DataFrame:
        """Run the ADF and KPSS tests on each target, in the longest clip."""
        tables = {name: self._run_stationarity_tests(target) for target, name in enumerate(self.targets)}
        return concatenate_by_variable(tables)

    def _run_stationarity_tests(self, target: int) -> pd.DataFrame:
        record = replace(self.forecaster.orders, d=0).difference_record(self.record)
        clip = max(record.iter_clips(), key=lambda segment: len(segment.time_indices))
        tests = run_stationarity_tests(clip.read(clip.time_indices)[:, target])
        rows = [asdict(result) | {"stationary": result.is_stationary} for result in tests]
        return pd.DataFrame(rows, columns=[*(field.name for field in fields(StationarityResult)), "stationary"])

    def _build_correlogram_table(self, target: int) -> pd.DataFrame:
        values = self.series[:, target]
        if has_nonzero_mean(values):
            values = values - describe_columns(values)["mean"]
        products = LagProducts.from_values(values, self.matrices, self.lags)
        stacf, stpacf = compute_stacf(products, self.is_classical), compute_stpacf(products, self.is_classical)
        return _build_lag_table(stacf=stacf, stpacf=stpacf)

    def _run_residual_tests(self, target: int) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return the table of residual tests for `target`, and the table of its residual STACF."""
        residuals = self.residuals[:, target]
        fitted_lags = [(term.lag, term.spatial_lag) for term in self.forecaster.orders.list_terms(1, 0)]
        if self.is_classical:
            whiteness_result, residual_stacf = run_classical_whiteness_test(
                residuals, self.matrices, self.lags, fitted_lags
            )
        else:
            whiteness_result, residual_stacf = run_whiteness_test(
                residuals, self.matrices, self.lags, fitted_lags, self._get_climatology_basis(target)
            )
        tests = {
            "whiteness": whiteness_result,
            "normality": run_normality_test(residuals, self.is_classical),
            "nonlinearity": run_nonlinearity_test(residuals, self.series[:, target], self.matrices, self.is_classical),
            "arch": run_arch_test(residuals, self.is_classical),
        }
        rows = [self._build_test_row(name, test) for name, test in tests.items()]
        return pd.DataFrame(rows), _build_lag_table(stacf=residual_stacf)

    def _get_climatology_basis(self, target: int) -> np.ndarray | None:
        """Return the time regressors that were fitted at each location, (step, term), or None without a climatology."""
        if (deseasonalizer := self.model.forecaster.deseasonalizer) is None:
            return None
        basis = deseasonalizer.cycles[target].basis
        return basis.build_design_matrix(self.record.time_axis, self.time_indices)[:, basis.shrinkage_factors > 0]

    def _build_test_row(self, name: str, test: ChiSquaredResult) -> dict[str, Any]:
        rejected = test.p_value < SIGNIFICANCE_LEVEL
        pass_verdict, reject_verdict = _VERDICTS[name]
        verdict = reject_verdict if rejected else pass_verdict
        if np.isnan(test.p_value):
            verdict = _UNTESTED_VERDICT
        if name == "arch" and rejected and self.forecaster.garch is not None:
            verdict = _ARCH_WITH_GARCH_VERDICT
        return {"test": name, **asdict(test), "p_value": test.p_value, "rejected": rejected, "verdict": verdict}


def _compute_residuals(forecaster: SpaceTimeArima, record: Record, time_indices: np.ndarray) -> np.ndarray:
    """Return the residuals at `time_indices`.

    Under GARCH, each is divided by its conditional standard deviation, since that ratio is what should be white noise.
    """
    error_indices, errors = forecaster.compute_residuals(record)
    residuals = np.full((len(time_indices), *errors.shape[1:]), np.nan, errors.dtype)
    residuals[np.searchsorted(time_indices, error_indices)] = errors
    if forecaster.garch is not None:
        residuals /= forecaster.estimates.scale
        variance_ratios = forecaster.garch.forecast_variance_ratios(residuals, np.arange(len(time_indices)), 1)
        residuals /= np.sqrt(variance_ratios[:, 0])
    return residuals[:, : record.n_targets]


def _build_weight_matrices(forecaster: SpaceTimeArima, record: Record, series: np.ndarray) -> WeightMatrices:
    """Return the model's weight matrices, extended to `_SPATIAL_LAGS` orders to reveal omitted spatial lags."""
    spatial_order = min(get_max_spatial_order(forecaster.settings, record.geometry), _SPATIAL_LAGS)
    if len(forecaster.matrices) >= spatial_order:
        return [matrix.csr for matrix in forecaster.matrices]
    extended = build_spatial_weights(forecaster.settings, record.geometry, spatial_order, lambda: series)
    return [matrix.csr for matrix in (*forecaster.matrices, *extended[len(forecaster.matrices) :])]


def _build_lag_table(**correlograms: Correlogram) -> pd.DataFrame:
    time_lags, spatial_lags = np.indices(next(iter(correlograms.values())).values.shape).reshape(2, -1)
    columns = {"time_lag": time_lags + 1, "spatial_lag": spatial_lags}
    for name, correlogram in correlograms.items():
        columns |= {name: correlogram.values.ravel(), f"{name}_band": correlogram.band.ravel()}
    return pd.DataFrame(columns)
