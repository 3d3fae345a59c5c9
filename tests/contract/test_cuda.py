"""Tests that require CUDA, with the CPU as the reference."""

import signal
from functools import partial

import numpy as np
import pytest
import torch
import xarray as xr
from support.fields import fit_quickly, make_temperature
from support.small_runs import BASE_OPTIONS, CPU_OPTIONS, DATA, NETWORKS, get_validation_curve
from support.training_hooks import call_at_step

import fieldcast as fc
from fieldcast.forecasters.registry import MODELS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")

DATA_WITH_GAPS = make_temperature(120, (18, 21))
DATA_WITH_GAPS["t2m"][:, 0, 0], DATA_WITH_GAPS["t2m"][::7, 3, 3] = np.nan, np.nan


def assert_matches_cpu(model, directory):
    """Compare forecasts to within a tenth of the data's noise, since TF32 and bfloat16 round differently."""
    model.save(directory / "model.fieldcast")
    forecast = model.predict(DATA_WITH_GAPS)
    assert forecast["t2m"].isnull().sum() == forecast.sizes["time"]
    xr.testing.assert_allclose(
        forecast, fc.load(directory / "model.fieldcast", device="cpu").predict(DATA_WITH_GAPS), 0, 0.1
    )


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("options", [{"precision": "float32"}, {}, {"compile": True}])
def test_cuda_training_curve_matches_cpu(name, options):
    settings, before = NETWORKS[name] | {"batch_size": 8}, torch.backends.cuda.matmul.allow_tf32
    model = fc.fit(DATA, name, device="cuda", **BASE_OPTIONS | settings | options)
    assert model.plan["compile"] == options.get("compile", False), model.notes
    assert torch.backends.cuda.matmul.allow_tf32 == before
    np.testing.assert_allclose(
        get_validation_curve(model), get_validation_curve(fc.fit(DATA, name, **CPU_OPTIONS | settings)), rtol=0.1
    )


def test_training_step_does_not_synchronize():
    try:
        with (
            call_at_step(21, lambda _: torch.cuda.set_sync_debug_mode("error")),
            call_at_step(29, lambda _: torch.cuda.set_sync_debug_mode("default")),
        ):
            fc.fit(DATA, "mslkstnet", device="cuda", **BASE_OPTIONS | {"max_steps": 30, "validation": 0})
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_cuda_training_resumes_from_checkpoint(tmp_path):
    fit = partial(fc.fit, DATA, "mlp", device="cuda", precision="float32", **BASE_OPTIONS)
    with call_at_step(6, lambda _: signal.raise_signal(signal.SIGINT)), pytest.raises(KeyboardInterrupt):
        fit(checkpoint=tmp_path)
    np.testing.assert_allclose(get_validation_curve(fit(checkpoint=tmp_path)), get_validation_curve(fit()), rtol=1e-4)


@pytest.mark.parametrize("name", [name for name, spec in MODELS.items() if spec.is_network])
def test_cuda_forecast_matches_cpu(name, tmp_path):
    assert_matches_cpu(fit_quickly(DATA_WITH_GAPS, name, device="cuda"), tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        {"objective": "quantile"},
        {"objective": "gaussian"},
        {"mc_dropout": 0.1},
        {"ensemble": 2},
        {"tile": 16},
        {"diffusivity": 1.0},
    ],
    ids=str,
)
def test_cuda_training_options_give_intervals(options, tmp_path):
    model = fit_quickly(DATA_WITH_GAPS, "mslkstnet", device="cuda", validation=0.3, baseline=None, **options)
    assert_matches_cpu(model, tmp_path)
    low, high = model.predict(DATA_WITH_GAPS, quantiles=[0.1, 0.9], members=3)["t2m_quantile"][:, :, 1:]
    assert (low < high).all()


def test_cuda_fine_tunes_pretrained_network(tmp_path):
    pretrained = fc.pretrain(DATA_WITH_GAPS, "unet", device="cuda", history=4, horizon=3, max_steps=4)
    assert_matches_cpu(fit_quickly(DATA_WITH_GAPS, "unet", device="cuda", init=pretrained, freeze="body"), tmp_path)
