"""Diffusion and flow matching as forecasters."""

from functools import cache
from pathlib import Path
from runpy import run_path
from types import SimpleNamespace

import numpy as np
import pytest
import xarray as xr
from support.fields import fit_quickly, make_temperature

import fieldcast as fc
from fieldcast.core.prediction import PredictionRequest
from fieldcast.forecasters.neural import memory_planner
from fieldcast.forecasters.neural.forecaster import NeuralForecaster
from fieldcast.forecasters.neural.generative import GenerativeForecaster
from fieldcast.forecasters.pipeline import get_networks

known_distribution = SimpleNamespace(
    **run_path(str(Path(__file__).parents[3] / "benchmarks" / "known_distribution.py"))
)


def get_denoiser(model):
    return get_networks(model.forecaster)[0]


@cache
def fit_cached(model="diffusion"):
    return fit_quickly(make_temperature(), model, width=8, learning_rate=0.03)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("diffusion", {"baseline": None}),
        ("flow-matching", {}),
        ("flow-matching", {"baseline": None, "denoiser": "transformer", "layers": 1, "patch": 1}),
    ],
)
def test_members_approach_exact_crps(model, options):
    data = known_distribution.simulate_process(known_distribution.TRAINING_STEPS + 200)
    sizes = {"history": 2, "horizon": 2, "width": 16, "depth": 1, "max_steps": 250, "learning_rate": 0.01}
    fitted = fc.fit(
        data.isel(time=slice(known_distribution.TRAINING_STEPS)),
        model,
        calibration=False,
        draws=2,
        batch_size=8,
        **sizes,
        **options,
    )
    scores = known_distribution.score_model(fitted, data, 30, 8)
    assert 0.95 < scores["crps"] < 1.15
    assert 0.75 < scores["spread"] < 1.25


@pytest.mark.parametrize("model", ["diffusion", "flow-matching"])
def test_seed_changes_only_members(model):
    forecaster, record = fit_cached(model).forecaster, fit_cached(model).schema.to_record(make_temperature())
    origins = np.array([100, 120])
    first, other_seed = (
        forecaster.predict_distribution(record, origins, PredictionRequest((0.1, 0.9), 3, seed=seed)) for seed in (0, 1)
    )
    for prediction in (first, other_seed):
        np.testing.assert_array_equal(prediction.forecast, forecaster.predict(record, origins))
    np.testing.assert_array_equal(first.offsets, other_seed.offsets)
    assert np.abs(first.draws - other_seed.draws).mean() > 0.5 * first.draws.std()
    assert abs(np.corrcoef(first.draws[:, 0].ravel(), first.draws[:, 1].ravel())[0, 1]) < 0.3
    larger_ensemble = forecaster.predict_distribution(record, origins[1:], PredictionRequest(members=11))
    np.testing.assert_allclose(larger_ensemble.draws[:3], first.draws[:, 1:], atol=1e-4)


def test_sampling_options_apply_to_copy():
    denoiser = get_denoiser(fit_cached())
    fewer = denoiser.with_sampling_options({"sampling_steps": "3", "draws": 2})
    assert (
        denoiser.forward_pass_count,
        fewer.forward_pass_count,
        fewer.with_sampling_options({"sampler": "ddpm"}).forward_pass_count,
    ) == (80, 6, 2000)
    assert fewer.weights is denoiser.weights
    for options in ({"sampler": "euler"}, {"sampling_steps": 1001}, {"sampling_steps": 0}, {"draws": 3}, {"width": 4}):
        with pytest.raises(fc.FieldcastError, match=next(iter(options))):
            denoiser.with_sampling_options(options)


def test_predict_accepts_other_sampler_unless_intervals_would_be_too_narrow():
    model = fit_quickly(data := make_temperature(), "diffusion", validation=0.15, baseline=None, max_steps=20)
    finer = model.predict(data, sampler="ddpm", sampling_steps=12, members=2)
    assert (finer["t2m_member"] != model.predict(data, members=2)["t2m_member"]).all()
    with pytest.raises(fc.FieldcastError, match="too narrow"):
        model.predict(data, sampling_steps=2, members=2)
    with pytest.raises(fc.FieldcastError, match="not a generative model"):
        fit_quickly(data, "linear").predict(data, sampler="ddpm")


@pytest.mark.parametrize("options", [{"objective": "quantile"}, {"mc_dropout": 0.1}, {"diffusivity": 1.0}])
def test_generative_model_rejects_other_losses(options):
    with pytest.raises(fc.FieldcastError, match=next(iter(options))):
        fit_quickly(make_temperature(), "diffusion", **options)


def test_unet_denoiser_requires_grid():
    series = make_temperature()["t2m"][:, 0, 0].reset_coords(drop=True)
    with pytest.raises(fc.FieldcastError, match="denoiser='transformer'"):
        fit_quickly(series, "diffusion", denoiser="unet")


def test_evaluation_time_is_reserved_without_changing_weights(monkeypatch):
    deadlines, fit = [], NeuralForecaster.fit
    monkeypatch.setattr(
        NeuralForecaster,
        "fit",
        lambda self, record, task, context, *baseline: (
            deadlines.append(context.deadline) or fit(self, record, task, context, *baseline)
        ),
    )
    generative_fit = GenerativeForecaster.fit
    monkeypatch.setattr(
        GenerativeForecaster,
        "fit",
        lambda self, record, task, context, *baseline: (
            deadlines.append(context.deadline) or generative_fit(self, record, task, context, *baseline)
        ),
    )
    data = make_temperature()
    model = fit_quickly(data, "diffusion", width=8, validation=0.2, time_budget=1e4, baseline=None)
    assert deadlines[1] < deadlines[0]
    xr.testing.assert_identical(fc.fit(data, "diffusion", **model.plan).predict(data), model.predict(data))


@pytest.mark.parametrize("denoiser", ["unet", "transformer"])
def test_paper_preset_trains_every_weight(denoiser):
    options = {"preset": "paper", "denoiser": denoiser, "width": 8, "depth": 1, "batch_size": 2, "averaging": 0}
    early, late = (
        get_denoiser(fit_quickly(make_temperature(), "flow-matching", max_steps=steps, **options)).weights
        for steps in (1, 4)
    )
    assert not [name for name in early if np.array_equal(early[name], late[name])]


def test_time_budget_does_not_change_memory_estimate(monkeypatch, tmp_path):
    monkeypatch.setattr(memory_planner, "get_device_memory", lambda device: 3 * 2**20)
    options = {
        "width": 8,
        "max_steps": 1,
        "baseline": None,
        "precision": "float32",
        "validation": 0.2,
        "calibration": False,
    }
    untimed = fit_quickly(data := make_temperature(60, (16, 16)), "flow-matching", **options)
    timed = fit_quickly(data, "flow-matching", time_budget=3600, checkpoint=tmp_path, **options)
    assert timed.plan["batch_size"] == untimed.plan["batch_size"] < 16
