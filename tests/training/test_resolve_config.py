"""Resolution of keyword options into a `FitConfig`."""

import pytest
from support.fields import make_record, make_temperature

from fieldcast.core.errors import OptionError
from fieldcast.core.task import ForecastTask
from fieldcast.forecasters.builder import apply_preset
from fieldcast.training.config import resolve_config


def test_each_option_is_converted_and_goes_to_its_part():
    options = {"target": "t2m", "history": "6", "climatology": "false", "time_budget": "5", "box": "0,1,2,3"}
    config = resolve_config("star", options | {"order": "1,0,0", "bounds": "0,"})
    assert config.data.target == ("t2m",)
    assert (config.task.history, config.task.horizon) == (6, None)
    assert config.pipeline.climatology is False
    assert config.runtime.time_budget == 5
    assert config.read.box == (0, 1, 2, 3)
    assert config.model.settings.order == (1, 0, 0)
    assert config.constraints.bounds == (0, None)


def test_result_options_omit_defaults_and_runtime_and_read_options():
    config = resolve_config("linear", {"horizon": 3, "seed": 0, "progress": False, "device": "cpu", "resample": "1D"})
    assert config.result_options == {"horizon": 3, "seed": 0}


def test_with_options_validates_and_leaves_the_original_unchanged():
    config = resolve_config("linear", {"horizon": 3, "period": "2020"})
    changed = config.with_options({"history": 5})
    assert (changed.task.history, changed.task.horizon, changed.read.period) == (5, 3, ("2020", "2020"))
    assert config.task.history is None
    with pytest.raises(OptionError, match="history=0"):
        config.with_options({"history": 0})


def test_explicit_option_overrides_the_preset_even_at_its_default_value():
    record, task = make_record(make_temperature(60, (8, 8))), ForecastTask(4, 2)
    published = apply_preset(resolve_config("unet", {"preset": "paper"}), record, task)
    assert (published.pipeline.baseline, published.pipeline.climatology) == (None, False)
    assert published.training.calendar is False
    config = resolve_config("unet", {"preset": "paper", "baseline": "linear", "calendar": True})
    overridden = apply_preset(config, record, task)
    assert (overridden.pipeline.baseline, overridden.training.calendar) == ("linear", True)


def test_external_forecast_selects_its_correction_model():
    config = resolve_config(None, {"baseline": "runs/*.nc"})
    assert (config.spec.name, config.external_forecast, config.pipeline.baseline) == ("linear", "runs/*.nc", None)


@pytest.mark.parametrize("name", ["checkpoint", "scheduler"])
def test_only_a_single_fit_accepts_run_options(name):
    resolve_config("linear", {name: "somewhere"}, is_resumable=True)
    with pytest.raises(OptionError, match=name):
        resolve_config("linear", {name: "somewhere"})
