"""Masked-autoencoder pretraining."""

import numpy as np
import pytest
import torch
import xarray as xr
from support.fields import generate_red_noise, make_grid, make_record, make_temperature

import fieldcast as fc
from fieldcast.core.errors import OptionError
from fieldcast.forecasters.neural.config import MaskingConfig
from fieldcast.forecasters.neural.pretraining import MaskedAutoencoder
from fieldcast.forecasters.pipeline import get_networks

QUICK_OPTIONS = {"history": 6, "horizon": 3, "max_steps": 2, "validation": 0}


def get_network(model):
    return get_networks(model.forecaster)[0]


def test_mask_hides_complete_tubes_at_ratio():
    geometry = make_record(make_temperature(10, (8, 12))).geometry
    mask = MaskingConfig(mask_ratio=2 / 3).sample_mask(6, geometry, np.random.default_rng(0))
    tubes = mask.reshape(3, 2, 2, 4, 3, 4).mean(axis=(1, 3, 5))
    assert sorted(tubes.ravel()) == [0] * 6 + [1] * 12


@pytest.mark.parametrize("horizon", [2, 8])
def test_masked_values_appear_only_in_targets(monkeypatch, horizon):
    mask = np.zeros((6, 20), bool)
    mask[3:, :8] = mask[1:3, 10:] = True
    captured, load_example = [], MaskedAutoencoder._load_example
    monkeypatch.setattr(MaskedAutoencoder, "_sample_mask", lambda *_: mask)
    monkeypatch.setattr(
        MaskedAutoencoder, "_load_example", lambda *arguments: captured.append(arguments) or load_example(*arguments)
    )
    data = make_temperature(40)
    data["t2m"][19, 0, 0] = data["t2m"][17, 2, 0] = np.nan
    fc.pretrain(data, "mlp", **QUICK_OPTIONS | {"horizon": horizon}, echoes=2)
    pretrained, record, device, *_, baseline = captured[0]
    changes = np.zeros((40, 1, 20), np.float32)
    changes[14:20, 0] = 5 * mask
    edited = record.map(lambda time_indices, values: values + changes[time_indices])
    (batch, target), (edited_batch, edited_target) = (
        load_example(pretrained, source, device, False, np.array([20]), baseline) for source in (record, edited)
    )
    for part in ("history", "known", "static"):
        assert torch.equal(getattr(batch, part), getattr(edited_batch, part))
    mask[5, 0] = False  # never observed
    expected = np.full((horizon, 20), np.nan)
    expected[:6] = np.where(mask, 5, np.nan)[-horizon:]
    np.testing.assert_allclose((edited_target - target).reshape(horizon, 20), expected, atol=1e-5)


def test_pretraining_reconstructs_only_predictable_data():
    def compute_loss_ratio(values):
        options = QUICK_OPTIONS | {
            "max_steps": 100,
            "validation": 0.2,
            "mask_ratio": 0.5,
            "mask_steps": 1,
            "mask_patch": 1,
        }
        curve = get_network(fc.pretrain(make_grid(values), "mlp", **options, climatology=False)).training_result.curve
        return curve[:, 1].min() / curve[0, 1]

    assert compute_loss_ratio(generate_red_noise(200, autocorrelation=0.95)) < 0.4
    assert compute_loss_ratio(generate_red_noise(200, autocorrelation=0)) > 0.97


@pytest.mark.parametrize("model", ["unet", "predrnn", "predformer", "lstm"])
def test_fine_tuning_transfers_body_and_zeroes_head(model, tmp_path):
    fc.pretrain(make_temperature(30, (8, 8)), model, **QUICK_OPTIONS).save(tmp_path / "masked.fc")
    data, options = make_temperature(40, (5, 6), seed=1), {"max_steps": 1, "validation": 0, "calibration": False}
    tuned = fc.fit(data, init=tmp_path / "masked.fc", **options, learning_rate=1e-12)
    before, after = get_network(fc.load(tmp_path / "masked.fc")).weights, get_network(tuned).weights
    for name in before.keys() - {"locations"}:
        if "running" not in name and "batches" not in name:
            np.testing.assert_allclose(after[name], 0 if name.startswith("network.head") else before[name], atol=1e-8)
    xr.testing.assert_allclose(tuned.predict(data), fc.fit(data, "linear", history=6, horizon=3).predict(data))


def test_pretraining_is_reproducible_and_rejects_forecasting():
    data = make_temperature(60)
    masked = fc.pretrain(data, "mlp", **QUICK_OPTIONS, mask_ratio=0.5)
    repeated = fc.pretrain(data, "mlp", **masked.plan)
    np.testing.assert_equal(get_network(repeated).weights, get_network(masked).weights)
    for operation in (masked.predict, lambda data: fc.evaluate(masked, data), lambda data: fc.forecast(data, masked)):
        with pytest.raises(OptionError, match="as `init`"):
            operation(data)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "linear"}, "cannot be pretrained"),
        ({"mask_ratio": 1}, "mask_ratio=1 is not allowed"),
        ({"mask_patch": 9, "mask_steps": 6}, "one tube covers"),
        ({"residuals_only": True}, "nothing to mask"),
        ({"ensemble": 3}, "does not apply to pretraining"),
    ],
)
def test_pretrain_rejects_invalid_options(options, message):
    with pytest.raises(OptionError, match=message):
        fc.pretrain(make_temperature(40), **{"model": "mlp"} | QUICK_OPTIONS | options)


def test_cli_pretrains_and_fine_tunes(command_line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_temperature(60).to_netcdf("west.nc")
    make_temperature(90, (3, 7)).to_netcdf("east.nc")
    assert "--model is required" in command_line("pretrain west.nc -o masked.fc", 2).err
    assert (
        "50%" in command_line("pretrain west.nc -o masked.fc --model mlp --mask-ratio 0.5 --max-steps 2 --width 8").out
    )
    assert "Frozen: hidden.0" in command_line("fit east.nc -o east.fc --init masked.fc --freeze 0.5 --max-steps 2").out
    assert fc.load("east.fc").plan["width"] == 8
    assert "not learned to forecast" in command_line("predict masked.fc west.nc -o next.nc", 2).err


def test_pretrain_rejects_conserve():
    with pytest.raises(OptionError, match="conserve does not apply"):
        fc.pretrain(make_temperature(40), "mlp", conserve=True, **QUICK_OPTIONS)
