"""Tests of a model's native quantiles and members, with calibration=False."""

import numpy as np
import pytest
from support.fields import fit_quickly, make_temperature

from fieldcast.core.errors import OptionError
from fieldcast.core.prediction import PredictionRequest, RawPrediction


def test_interval_from_few_draws_has_nominal_coverage():
    values = np.random.default_rng(0).normal(size=(10, 20_000))
    prediction = RawPrediction.from_members(values[1:], PredictionRequest((0.1, 0.9), is_final=True))
    low, high = prediction.forecast + prediction.offsets
    assert np.mean((low < values[0]) & (values[0] < high)) == pytest.approx(0.8, abs=0.01)


def test_quantile_beyond_sample_size_raises(caplog):
    data = make_temperature(40)
    diffusion_model = fit_quickly(data, "diffusion", calibration=False, max_steps=1, width=8, depth=1, sampling_steps=1)
    for model, level in ((diffusion_model, 0.95), (fit_quickly(data, "esn", calibration=False), 0.01)):
        with pytest.raises(OptionError, match=f"quantile {level} requires"):
            model.predict(data, quantiles=[0.5, level])
        model.predict(data, quantiles=[0.25, 0.75], members=2)
    diffusion_model.predict(data, quantiles=0.95, draws=20)
    assert "disagreement" not in caplog.text


@pytest.mark.parametrize("option", [{"ensemble": 2}, {"mc_dropout": 0.1}])
def test_epistemic_only_members_warn_once(option, caplog):
    model = fit_quickly(make_temperature(), "mlp", calibration=False, max_steps=1, **option)
    for _ in range(2):
        model.predict(make_temperature(), members=2)
    assert caplog.text.count("networks' disagreement") == 1
