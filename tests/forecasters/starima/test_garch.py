"""GARCH against the `arch` package, a reference recursion, and simulations."""

import numpy as np
import pytest
from arch import arch_model
from scipy.optimize import minimize

from fieldcast.core.errors import DataError
from fieldcast.forecasters.starima import garch
from fieldcast.forecasters.starima.garch import Garch
from fieldcast.serialization import model_file


def simulate_garch(steps, locations, alpha=0.1, beta=0.8, correlation=0.0, tail_dof=None, seed=0):
    """Return errors, (step, 1, location), with `correlation` between the locations' shocks."""
    rng = np.random.default_rng(seed)
    shape = steps, locations
    shocks = rng.standard_t(tail_dof, shape) * np.sqrt(1 - 2 / tail_dof) if tail_dof else rng.normal(size=shape)
    errors = np.sqrt(1 - correlation) * shocks + np.sqrt(correlation) * rng.normal(size=(steps, 1))
    variance = 1
    for row in errors:
        row *= np.sqrt(variance)
        variance = 1 - alpha - beta + alpha * row**2 + beta * variance
    return errors[:, None]


def with_gaps(errors, missing_fraction=0.3):
    return np.where(np.random.default_rng(1).random(errors.shape) < missing_fraction, np.nan, errors)


def compute_variances(errors, alpha, beta):
    history = [np.ones(errors.shape[1:])]
    for row in errors:
        history.append(1 - alpha - beta + alpha * np.where(np.isnan(row), history[-1], row**2) + beta * history[-1])
    return np.array(history)


def make_garch(alpha, beta):
    return Garch(np.array(alpha), np.array(beta), *np.full((2, *np.shape(alpha)), np.nan))


def test_garch_estimates_and_forecasts_match_arch_package():
    errors = simulate_garch(20_000, 1, tail_dof=8)
    errors /= errors.std()
    fitted, model = Garch.fit(errors, pooled=False), arch_model(errors.ravel(), mean="Zero", rescale=False)
    alpha, beta, reference = fitted.alpha.item(), fitted.beta.item(), model.fit(disp="off")
    np.testing.assert_allclose([alpha, beta], reference.params.iloc[1:], atol=2e-3)
    np.testing.assert_allclose(
        [fitted.alpha_error.item(), fitted.beta_error.item()], reference.std_err.iloc[1:], rtol=0.1
    )
    expected = model.fix([1 - alpha - beta, alpha, beta]).forecast(horizon=5).variance.to_numpy()
    np.testing.assert_allclose(fitted.forecast_variance_ratios(errors, np.array([len(errors)]), 5)[..., 0, 0], expected)


def test_pooled_fit_with_gaps_minimizes_deviance():
    errors = with_gaps(simulate_garch(600, 8, correlation=0.5))

    def compute_deviance(point):
        h = compute_variances(errors, *point)[:-1]
        return np.nansum(np.log(h) + errors**2 / h)

    fitted, best = (
        Garch.fit(errors, pooled=True),
        minimize(compute_deviance, [0.1, 0.8], method="Nelder-Mead", tol=1e-5).x,
    )
    np.testing.assert_allclose([fitted.alpha.item(), fitted.beta.item()], best, atol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_fit_recovers_coefficients_per_variable_and_location(dtype):
    alpha, beta = np.array([0.05, 0.15, 0.3]), np.array([0.9, 0.6, 0.2])
    errors = with_gaps(simulate_garch(60_000, 3, alpha, beta), 0.05).astype(dtype)
    fitted = Garch.fit(np.concatenate([errors, errors[..., ::-1]], axis=1), pooled=False)
    np.testing.assert_allclose(fitted.alpha, [alpha, alpha[::-1]], atol=0.025)
    np.testing.assert_allclose(fitted.beta, [beta, beta[::-1]], atol=0.04)


def compute_coverage(fitted):
    pairs = (fitted.alpha - 0.1, fitted.alpha_error), (fitted.beta - 0.8, fitted.beta_error)
    return np.array([np.mean(abs(deviation) < 1.96 * error) for deviation, error in pairs])


def test_coefficient_intervals_cover_with_heavy_tails():
    errors = simulate_garch(8000, 600, tail_dof=10)
    assert (abs(compute_coverage(Garch.fit(errors / errors.std(axis=0), pooled=False)) - 0.95) < 0.025).all()


def test_pooled_intervals_cover_when_locations_are_correlated():
    errors = np.concatenate([simulate_garch(1500, 6, correlation=0.8, seed=seed) for seed in range(150)], axis=1)
    assert (compute_coverage(Garch.fit(errors / errors.std(axis=0), pooled=True)) > 0.9).all()


def test_forecast_intervals_cover_at_low_and_high_volatility():
    errors = simulate_garch(3000, 100, 0.2, 0.7)
    ratios = Garch.fit(errors[:2000], pooled=True).forecast_variance_ratios(errors, np.arange(2000, 3000), 1)[:, 0]
    is_covered = abs(errors[2000:]) < 1.96 * np.sqrt(ratios)
    assert [is_covered[ratios < 0.6].mean(), is_covered[ratios > 2].mean()] == pytest.approx([0.95, 0.95], abs=0.01)


@pytest.mark.parametrize(("pooled", "max_std"), [(True, 0.01), (False, 0.06)])
def test_white_noise_gives_constant_variance(pooled, max_std):
    errors = simulate_garch(3000, 300, 0, 0)
    assert (Garch.fit(errors, pooled).forecast_variance_ratios(errors, np.arange(0, 3000, 10), 1) - 1).std() < max_std


@pytest.mark.parametrize("pooled", [True, False])
@pytest.mark.parametrize("steps", [1, 2, 10, 200])
def test_degenerate_series_give_stationary_coefficients(steps, pooled):
    noise = np.random.default_rng(0).normal(size=(steps, 1, 50))
    time = np.arange(steps)[:, None, None]
    kinds = [noise, noise**5, noise * (noise > 1.5), noise * 1.05**time, noise * (time < 5), np.sign(noise)]
    errors = np.concatenate(kinds, axis=1)
    errors /= np.sqrt(np.mean(errors**2, axis=0)).clip(min=1e-9)
    fitted = Garch.fit(errors, pooled)
    assert ((fitted.alpha >= 0) & (fitted.beta >= 0) & (fitted.alpha + fitted.beta < 1)).all()
    assert np.isnan(fitted.alpha_error[fitted.alpha * fitted.beta == 0]).all()
    assert (fitted.forecast_variance_ratios(errors, np.arange(steps + 1), 2) > 0).all()


def test_fit_ignores_empty_and_constant_series():
    errors = simulate_garch(1000, 4)
    padded = np.concatenate([errors, 0 * errors[..., :1], np.nan * errors[..., :1]], axis=2)
    assert Garch.fit(padded, pooled=True).alpha == Garch.fit(errors, pooled=True).alpha
    for fitted in (Garch.fit(padded[..., 4:], pooled) for pooled in (True, False)):
        assert not (fitted.alpha + fitted.beta).any()
        assert np.isnan(fitted.beta_error).all()


def test_fit_raises_on_infinite_errors_or_nonconvergence(monkeypatch):
    errors = simulate_garch(500, 2)
    with pytest.raises(DataError, match="infinite"):
        Garch.fit(np.where(errors > 2, np.inf, errors), pooled=True)
    monkeypatch.setattr(garch, "_MAX_PASSES", 1)
    with pytest.raises(DataError, match="did not converge"):
        Garch.fit(errors, pooled=False)


def test_variance_ratios_match_reference_recursion():
    errors, rows = with_gaps(simulate_garch(50, 3)), np.array([0, 7, 7, 30, 50])
    actual = make_garch([[0.2]], [[0.7]]).forecast_variance_ratios(errors, rows, 4)
    for row, leads in zip(rows, actual, strict=True):
        unknown = np.concatenate([errors[:row], np.full((3, 1, 3), np.nan)])
        np.testing.assert_allclose(leads, compute_variances(unknown, 0.2, 0.7)[row:])


def test_variance_ratios_ignore_steps_beyond_memory():
    model, errors = make_garch([[0.1]], [[0.8]]), with_gaps(simulate_garch(500, 20), 0.9)
    full, recent = (
        model.forecast_variance_ratios(history, np.array([len(history)]), 1)
        for history in (errors, errors[-model.memory_steps :])
    )
    np.testing.assert_allclose(recent, full, atol=1e-5)
    assert (
        model.memory_steps,
        make_garch([[0.0]], [[0.0]]).memory_steps,
        make_garch([[0.1]], [[0.8999]]).memory_steps,
    ) == (132, 1, 4000)


def test_garch_survives_save_and_load(tmp_path):
    fitted = Garch.fit(simulate_garch(300, 2), pooled=False)
    model_file.write(fitted, tmp_path / "garch")
    np.testing.assert_equal(vars(model_file.read(tmp_path / "garch")), vars(fitted))
