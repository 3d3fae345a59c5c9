import numpy as np
import pytest
from scipy.signal import lfilter
from statsmodels.stats.multitest import multipletests

from fieldcast.evaluation.significance import PairedLossTest, adjust_p_values_holm, compute_overlap


def simulate_persistence_losses(rng, trial_count, forecast_count, horizon, autocorrelation):
    """Return squared errors of overlapping forecasts, summed over leads, for a series with AR(1) increments."""
    walk = lfilter(
        [1], [1, -autocorrelation], rng.normal(size=(trial_count, 200 + forecast_count + horizon)), axis=1
    ).cumsum(axis=1)[:, 199:]
    return sum(
        (walk[:, lead : lead + forecast_count] - walk[:, :forecast_count]) ** 2 for lead in range(1, horizon + 1)
    )


def simulate_paired_tests(forecast_count, horizon, autocorrelation, loss_ratio=1.0, trial_count=1000):
    rng = np.random.default_rng([forecast_count, horizon])
    model_losses, reference_losses = (
        simulate_persistence_losses(rng, trial_count, forecast_count, horizon, autocorrelation) for _ in range(2)
    )
    return [
        PairedLossTest(first, loss_ratio * second, horizon)
        for first, second in zip(model_losses, reference_losses, strict=True)
    ]


@pytest.mark.parametrize(
    ("forecast_count", "horizon", "autocorrelation"),
    [
        (15, 1, 0),
        (40, 1, 0.7),
        (400, 1, 0.95),
        (24, 6, 0),
        (100, 6, 0.7),
        (100, 24, 0),
        (500, 12, 0.5),
        (1000, 24, 0.7),
    ],
)
def test_p_value_has_nominal_size_for_equal_models(forecast_count, horizon, autocorrelation):
    assert (
        0.025
        <= np.mean(
            [
                paired_test.compute_p_value() < 0.05
                for paired_test in simulate_paired_tests(forecast_count, horizon, autocorrelation)
            ]
        )
        <= 0.07
    )


@pytest.mark.parametrize(("forecast_count", "horizon", "autocorrelation"), [(20, 6, 0.95), (100, 24, 0.9)])
def test_p_value_is_conservative_for_short_persistent_series(forecast_count, horizon, autocorrelation):
    assert (
        np.mean(
            [
                paired_test.compute_p_value() < 0.05
                for paired_test in simulate_paired_tests(forecast_count, horizon, autocorrelation)
            ]
        )
        <= 0.06
    )


@pytest.mark.parametrize(("forecast_count", "horizon", "autocorrelation"), [(150, 1, 0), (500, 1, 0.7), (500, 6, 0.3)])
def test_p_value_detects_true_difference(forecast_count, horizon, autocorrelation):
    assert (
        np.mean(
            [
                paired_test.compute_p_value() < 0.05
                for paired_test in simulate_paired_tests(forecast_count, horizon, autocorrelation, 2, 200)
            ]
        )
        > 0.85
    )


@pytest.mark.parametrize(
    ("forecast_count", "horizon", "autocorrelation"), [(30, 1, 0), (20, 6, 0.95), (60, 6, 0.5), (400, 12, 0.5)]
)
def test_skill_interval_has_nominal_coverage(forecast_count, horizon, autocorrelation):
    low, high = np.transpose(
        [
            paired_test.compute_skill_interval()
            for paired_test in simulate_paired_tests(forecast_count, horizon, autocorrelation, 4, 400)
        ]
    )
    assert 0.91 <= np.mean((low < 0.5) & (high > 0.5)) <= 0.99


def simulate_daily_losses(rng, hour, autocorrelation, forecast_count=88):
    """Return squared errors, summed over 3 hourly leads, with a daily cycle that peaks at `hour`."""
    weather = lfilter([np.sqrt(1 - autocorrelation**2)], [1, -autocorrelation], rng.normal(size=forecast_count + 203))[
        200:
    ]
    errors = 3 * np.cos(2 * np.pi * (np.arange(forecast_count + 3) - hour) / 24) + 0.3 * weather
    return sum(errors[lead : lead + forecast_count] ** 2 for lead in range(3))


@pytest.mark.parametrize("autocorrelation", [0, 0.8])
def test_p_value_has_nominal_size_with_daily_cycle(autocorrelation):
    rng, hours = np.random.default_rng(0), np.arange(88) % 24
    paired_tests = [
        PairedLossTest(
            simulate_daily_losses(rng, 0, autocorrelation), simulate_daily_losses(rng, 6, autocorrelation), 3, [hours]
        )
        for _ in range(1000)
    ]
    assert 0.03 <= np.mean([paired_test.compute_p_value() < 0.05 for paired_test in paired_tests]) <= 0.07


@pytest.mark.parametrize(("forecast_count", "horizon", "autocorrelation"), [(30, 1, 0), (100, 6, 0.7)])
def test_skill_interval_excludes_zero_exactly_when_test_rejects(forecast_count, horizon, autocorrelation):
    paired_tests = simulate_paired_tests(forecast_count, horizon, autocorrelation, 2, 200)
    assert [np.prod(paired_test.compute_skill_interval()) > 0 for paired_test in paired_tests] == [
        paired_test.compute_p_value() < 0.05 for paired_test in paired_tests
    ]


def test_p_value_is_nan_for_too_few_forecasts_and_one_for_ties():
    losses = np.random.default_rng(0).random(30)
    assert np.isnan(
        [
            PairedLossTest(losses, 9 * losses, 12).compute_p_value(),
            *PairedLossTest(losses[:9], losses[1:10], 1).compute_skill_interval(),
        ]
    ).all()
    assert PairedLossTest(losses, losses * (1 + 1e-7), 1).compute_p_value() == 1


def test_overlap_decreases_with_origin_stride():
    assert [compute_overlap(np.arange(0, 600, stride), 12) for stride in (1, 6, 24)] == [12, 2, 1]


def test_holm_agrees_with_statsmodels():
    p_values = np.random.default_rng(0).random(9) ** 3
    np.testing.assert_allclose(adjust_p_values_holm(p_values), multipletests(p_values, method="holm")[1])
