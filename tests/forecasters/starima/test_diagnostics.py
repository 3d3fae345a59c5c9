import numpy as np
import pandas as pd
import pytest
from arch.univariate import GARCH, Normal, ZeroMean
from scipy.signal import detrend, lfilter
from scipy.sparse import csr_array
from statsmodels.api import OLS
from statsmodels.stats.diagnostic import acorr_ljungbox, het_arch
from statsmodels.stats.stattools import jarque_bera
from statsmodels.tsa import stattools

from fieldcast.forecasters.starima.diagnostics import correlogram, stationarity
from fieldcast.forecasters.starima.diagnostics.correlogram import (
    LagProducts,
    compute_spatial_lags,
    compute_stacf,
    compute_stpacf,
)
from fieldcast.forecasters.starima.diagnostics.descriptive import (
    compute_correlations,
    describe_columns,
    has_nonzero_mean,
    pool_descriptions,
)
from fieldcast.forecasters.starima.diagnostics.residuals import (
    run_arch_test,
    run_classical_whiteness_test,
    run_nonlinearity_test,
    run_normality_test,
    run_whiteness_test,
)
from fieldcast.forecasters.starima.diagnostics.stationarity import choose_differences


class Lattice:
    """A square grid with rook weights, whose noise is correlated over about `correlation_length` cells."""

    def __init__(self, side=4, correlation_length=3.0):
        cells = np.indices((side, side)).reshape(2, -1).T
        distances = np.linalg.norm(cells[:, None] - cells, axis=2)
        self.dense = (distances == 1) / (distances == 1).sum(axis=1, keepdims=True)
        self.matrices = [csr_array(self.dense)]
        self.mixing = np.linalg.cholesky(np.exp(-distances / correlation_length)).T
        self.rng = np.random.default_rng(0)

    def simulate_noise(self, steps, missing=0.0):
        values = self.rng.normal(size=(steps, len(self.dense))) @ self.mixing
        return np.where(self.rng.random(values.shape) < missing, np.nan, values)

    def simulate_star(
        self, steps, own_coefficient=0.4, neighbor_coefficient=0.3, nonlinear_coefficient=0.0, garch=False
    ):
        values = self.simulate_noise(steps + 30)
        variance = 1
        for step in range(1, len(values)):
            values[step] *= np.sqrt(variance)
            variance = 0.1 + 0.2 * values[step] ** 2 + 0.7 * variance if garch else 1
            last = values[step - 1]
            values[step] += (
                own_coefficient * last
                + neighbor_coefficient * self.dense @ last
                - nonlinear_coefficient * (np.abs(last) - 1)
            )
        return values[30:]

    def compute_residuals(self, values):
        """Return the residuals of each location's least-squares regression on its own and its neighbors'
        last values.
        """
        values = values - values.mean(axis=0)
        inputs = np.stack([values[:-1].T, self.dense @ values[:-1].T], axis=2)
        fitted = inputs @ np.linalg.solve(inputs.mT @ inputs, inputs.mT @ values[1:].T[..., None])
        return np.vstack([np.full(len(self.dense), np.nan), values[1:] - fitted[..., 0].T])


def compute_rejection_rate(test, trial_count):
    return np.mean([test().p_value < 0.05 for _ in range(trial_count)])


def simulate_autoregression(*polynomial, steps, locations=6, seed=0):
    rng = np.random.default_rng(seed)
    return lfilter([1], polynomial, rng.normal(size=(steps, 1)) + rng.normal(size=(steps, locations)), axis=0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("root", [0.5, 0.97, 1])
def test_unit_root_tests_agree_with_statsmodels(root):
    series = 100 + simulate_autoregression(1, -root, steps=300)[:, 0]
    statistic, p_value, *_ = stattools.adfuller(series, 4, autolag=None)
    assert stationarity.compute_adf_statistic(series, 4) == pytest.approx(statistic)
    assert stationarity.compute_adf_p_value(statistic) == pytest.approx(p_value)
    assert stationarity.compute_kpss_statistic(series, 5) == pytest.approx(stattools.kpss(series, "c", 5)[0])
    assert stationarity.compute_kpss_statistic(series, 5, trend=True) == pytest.approx(
        stattools.kpss(series, "ct", 5)[0]
    )


def test_kpss_p_values_match_the_published_table():
    actual = [stationarity.compute_kpss_p_value(statistic) for statistic in (0.347, 0.463, 0.574, 0.739, 50)]
    assert actual == pytest.approx([0.1, 0.05, 0.025, 0.01, 0], abs=1e-3)


@pytest.mark.parametrize(
    ("polynomial", "steps", "d"), [((1, -0.5), 60, 0), ((1, -0.98), 5000, 0), ((1, -1), 200, 1), ((1, -2, 1), 300, 2)]
)
@pytest.mark.parametrize("missing", [0, 0.2])
def test_choose_differences_recovers_integration_order(polynomial, steps, d, missing):
    actual = []
    for seed in range(10):
        values = simulate_autoregression(*polynomial, steps=steps, seed=seed)
        values[np.random.default_rng(seed).random(values.shape) < missing] = np.nan
        actual.append(choose_differences(np.column_stack([values, np.ones((steps, 9)), np.full((steps, 99), np.nan)])))
    assert actual.count(d) >= 8


def test_choose_differences_detects_detrended_random_walk():
    walks = [detrend(simulate_autoregression(1, -1, steps=150, seed=seed), axis=0) for seed in range(20)]
    assert sum(map(choose_differences, walks)) >= 15


def test_choose_differences_handles_degenerate_records():
    line = np.arange(50.0)[:, None]
    cases = [line[:8], np.ones((50, 3)), np.full((50, 3), np.nan), 0.1 * line, line**2]
    assert list(map(choose_differences, cases)) == [0, 0, 0, 1, 2]


def test_single_location_correlograms_match_acf_and_pacf():
    values = simulate_autoregression(1, -0.5, 0.3, steps=200, locations=1)
    actual = LagProducts.from_values(values - values.mean(), [], 8)
    np.testing.assert_allclose(
        compute_stacf(actual).values[:, 0], stattools.acf(values[:, 0], adjusted=True, nlags=8)[1:]
    )
    np.testing.assert_allclose(compute_stpacf(actual).values[:, 0], stattools.pacf(values[:, 0], 8, "ywadjusted")[1:])


def test_stpacf_matches_clustered_regression():
    lattice = Lattice(3)
    values = lattice.simulate_star(4000)
    fields = [values, values @ lattice.dense.T]
    design = np.column_stack([field[2 - lag : -lag].ravel() for lag in (1, 2) for field in fields])
    actual = compute_stpacf(LagProducts.from_values(values, lattice.matrices, 2))
    for terms in (3, 4):
        groups = {"groups": np.arange(len(design)) // 9}
        fit = OLS(values[2:].ravel(), design[:, :terms]).fit(cov_type="cluster", cov_kwds=groups)
        assert actual.values.flat[terms - 1] == pytest.approx(fit.params[-1], abs=2e-3)
        assert actual.band.flat[terms - 1] == pytest.approx(1.96 * fit.bse[-1], rel=0.01)


def test_lag_products_are_independent_of_chunk_size(monkeypatch):
    lattice = Lattice()
    values = lattice.simulate_noise(101, missing=0.2)
    expected = LagProducts.from_values(values, lattice.matrices, 3)
    monkeypatch.setattr(correlogram, "_CHUNK_VALUES", 1)
    chunked = LagProducts.from_values(values, lattice.matrices, 3)
    np.testing.assert_allclose(chunked.by_step, expected.by_step)
    np.testing.assert_array_equal(chunked.pair_counts, expected.pair_counts)


def test_spatial_lags_redistribute_weight_of_missing_neighbor():
    matrix = csr_array([[0, 0.25, 0.75], [0.5, 0, 0.5], [0, 1, 0]])
    assert compute_spatial_lags(np.array([[1, np.nan, 4]]), [matrix]).tolist() == [[[1, 0, 4], [4, 0, 0]]]


def test_stacf_is_unbiased_with_missing_values():
    lattice = Lattice()
    values = lattice.simulate_star(3000)
    expected, with_gaps = (
        compute_stacf(LagProducts.from_values(series, lattice.matrices, 2)).values
        for series in (values, values + 0 * lattice.simulate_noise(3000, 0.2))
    )
    np.testing.assert_allclose(with_gaps, expected, atol=0.03)


@pytest.mark.parametrize("function", [compute_stacf, compute_stpacf])
def test_robust_bands_have_nominal_size_unlike_classical_bands(function):
    lattice = Lattice()
    samples = [LagProducts.from_values(lattice.simulate_noise(300), lattice.matrices, 5) for _ in range(150)]
    robust, classical = (
        np.mean(
            [np.abs(result.values) > result.band for result in (function(sample, is_classical) for sample in samples)]
        )
        for is_classical in (False, True)
    )
    assert 0.03 < robust < 0.07
    assert classical > 0.2


@pytest.mark.parametrize(("steps", "side", "missing"), [(100, 2, 0), (100, 4, 0.2), (100, 8, 0), (500, 2, 0)])
def test_whiteness_has_nominal_size_on_correlated_noise(steps, side, missing):
    lattice = Lattice(side)
    assert (
        0.03
        <= compute_rejection_rate(
            lambda: run_whiteness_test(lattice.simulate_noise(steps, missing), lattice.matrices, 10)[0], 1200
        )
        <= 0.07
    )


def test_whiteness_has_nominal_size_on_fitted_residuals():
    lattice = Lattice()
    fitted = [(1, 0), (1, 1)]
    size = compute_rejection_rate(
        lambda: run_whiteness_test(lattice.compute_residuals(lattice.simulate_star(100)), lattice.matrices, 10, fitted)[
            0
        ],
        1200,
    )
    assert 0.03 <= size <= 0.07


def test_whiteness_corrects_for_fitted_harmonics():
    lattice = Lattice(20, correlation_length=0.1)
    basis = np.column_stack([np.ones(96), np.sin(np.arange(96) * np.pi / 6), np.cos(np.arange(96) * np.pi / 6)])
    residuals = (np.eye(96) - basis @ np.linalg.pinv(basis)) @ lattice.simulate_noise(96)
    assert run_whiteness_test(residuals, [], 10, removed_basis=basis)[0].p_value > 0.01
    assert run_whiteness_test(residuals, [], 10)[0].p_value < 1e-4


@pytest.mark.parametrize(("own_coefficient", "neighbor_coefficient"), [(0.3, 0), (0, 0.3)])
def test_whiteness_has_power(own_coefficient, neighbor_coefficient):
    lattice = Lattice()
    assert (
        compute_rejection_rate(
            lambda: run_whiteness_test(
                lattice.simulate_star(200, own_coefficient, neighbor_coefficient), lattice.matrices, 10
            )[0],
            30,
        )
        > 0.8
    )


def test_classical_whiteness_overrejects_only_on_correlated_noise():
    independent, correlated = Lattice(correlation_length=0.01), Lattice()
    assert (
        compute_rejection_rate(
            lambda: run_classical_whiteness_test(independent.simulate_noise(200), independent.matrices, 10)[0], 100
        )
        < 0.12
    )
    assert (
        compute_rejection_rate(
            lambda: run_classical_whiteness_test(correlated.simulate_noise(200), correlated.matrices, 10)[0], 100
        )
        > 0.9
    )


def test_residual_tests_count_duplicate_locations_once():
    single = simulate_autoregression(1, -0.1, steps=200, locations=1)
    copies, matrices = single.repeat(4, axis=1), Lattice(2).matrices
    assert run_whiteness_test(copies, matrices, 10)[0].p_value == pytest.approx(
        run_whiteness_test(single, [], 10)[0].p_value
    )
    assert run_normality_test(copies).p_value == pytest.approx(run_normality_test(single).p_value)
    assert run_nonlinearity_test(copies, copies, matrices).p_value == pytest.approx(
        run_nonlinearity_test(single, single, []).p_value
    )


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_residual_tests_match_statsmodels_on_single_series():
    model = ZeroMean(volatility=GARCH(), distribution=Normal(seed=0))
    series = model.simulate([0.1, 0.1, 0.8], 5000)["data"].to_numpy()
    values = series[:, None]
    assert run_normality_test(values).statistic == pytest.approx(jarque_bera(series)[0], rel=0.03)
    for actual, tested in (
        (run_classical_whiteness_test(values - values.mean(), [], 5)[0], series),
        (run_arch_test(values, classical=True), (series - series.mean()) ** 2),
    ):
        assert actual.statistic == pytest.approx(acorr_ljungbox(tested, [5])["lb_stat"].item(), rel=1e-3)
    assert max(run_arch_test(values).p_value, het_arch(series, 5)[1]) < 1e-6


def test_classical_nonlinearity_matches_lagrange_multiplier_test():
    values = Lattice().simulate_star(300, nonlinear_coefficient=0.3)[:, :1]
    now, last, before = values[2:, 0], values[1:-1, 0], values[:-2, 0]
    linear = np.column_stack([np.ones(298), last, before])
    wider = np.column_stack([linear, last**2, last * before, before**2, last**3, before**3])
    expected, _, df = OLS(now, wider).fit().compare_lm_test(OLS(now, linear).fit())
    actual = run_nonlinearity_test(values, values, [], classical=True)
    assert (actual.statistic, actual.df) == (pytest.approx(expected), df)


def compute_rejection_rates(lattice, simulate, trial_count):
    """Return the rejection rates of the normality, ARCH and nonlinearity tests."""
    p_values = []
    for _ in range(trial_count):
        values = simulate()
        residuals = lattice.compute_residuals(values)
        tests = (
            run_normality_test(residuals),
            run_arch_test(residuals),
            run_nonlinearity_test(residuals, values, lattice.matrices),
        )
        p_values.append([result.p_value for result in tests])
    return np.mean(np.array(p_values) < 0.05, axis=0)


def test_normality_arch_and_nonlinearity_have_nominal_size():
    lattice = Lattice()
    assert compute_rejection_rates(lattice, lambda: lattice.simulate_star(120), 300) == pytest.approx(
        [0.05] * 3, abs=0.03
    )


def test_residual_tests_reject_only_their_own_alternative():
    lattice = Lattice()
    heavy_tail_rates = compute_rejection_rates(
        lattice, lambda: lattice.simulate_noise(200) * lattice.rng.exponential(size=(200, 1)) ** 0.5, 30
    )
    garch_rates = compute_rejection_rates(lattice, lambda: lattice.simulate_star(200, garch=True), 30)
    nonlinear_rates = compute_rejection_rates(
        lattice, lambda: lattice.simulate_star(200, nonlinear_coefficient=0.3), 30
    )
    assert min(heavy_tail_rates[0], garch_rates[1], nonlinear_rates[2]) > 0.9
    assert max(heavy_tail_rates[1], heavy_tail_rates[2], garch_rates[2], nonlinear_rates[0]) < 0.2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("values", [np.ones((50, 4)), np.full((50, 4), np.nan), np.eye(4)])
def test_degenerate_residuals_give_nan_p_value(values):
    tests = (
        run_normality_test(values),
        run_arch_test(values),
        run_nonlinearity_test(values, values, Lattice(2).matrices),
    )
    assert np.isnan([result.p_value for result in tests]).all()


@pytest.mark.filterwarnings("error")
def test_descriptions_agree_with_pandas():
    values = 1e6 + Lattice(3).simulate_noise(60, missing=0.3)
    values[:, 0], values[:, 1] = np.nan, 2
    halves = [describe_columns(half) for half in np.split(values, [20])]
    pooled = pool_descriptions({name: np.stack([half[name] for half in halves]) for name in halves[0]})
    for name, expected in pd.DataFrame(values).agg(list(pooled)).iterrows():
        np.testing.assert_allclose(describe_columns(values)[name], expected)
        np.testing.assert_allclose(pooled[name], expected)
    np.testing.assert_allclose(compute_correlations(values), pd.DataFrame(values).corr(), atol=1e-8)


def test_has_nonzero_mean_distinguishes_offset_from_persistence():
    values = simulate_autoregression(1, -0.9, steps=400)
    assert not has_nonzero_mean(values)
    assert has_nonzero_mean(values + 5)
