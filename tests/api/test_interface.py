"""Conventions shared by the public functions."""

import ast
import doctest
import inspect
import re

import numpy as np
import pytest
import typer
import xarray as xr
from support.fields import make_temperature
from typer.core import TyperArgument

import fieldcast as fc
from fieldcast.cli.main import app
from fieldcast.core import errors
from fieldcast.core.options import FIT_OPTIONS, FORMAT_OPTIONS, READ_OPTIONS, RUN_OPTIONS, SCORE_OPTIONS
from fieldcast.evaluation import leakage
from fieldcast.evaluation.options import ScoreOptions
from fieldcast.forecasters.config import PipelineConfig, RuntimeConfig, TaskConfig
from fieldcast.forecasters.neural.config import MaskingConfig
from fieldcast.forecasters.transforms import ConstraintConfig
from fieldcast.inference.request import PredictOptions
from fieldcast.io.options import ReadOptions
from fieldcast.training.config import SHARED_TRAINING_OPTIONS, DataConfig
from fieldcast.training.fine_tuning import FineTuningConfig

FUNCTIONS = {name: getattr(fc, name) for name in fc.__all__ if inspect.isfunction(getattr(fc, name))}
FUNCTIONS |= {f"plot.{name}": getattr(fc.plot, name) for name in fc.plot.__all__}
FUNCTIONS |= {f"Model.{name}": getattr(fc.Model, name) for name in ("predict", "save", "summary")}
CLASSES = [getattr(fc, name) for name in fc.__all__ if inspect.isclass(getattr(fc, name))]
SHARED_CONFIGS = (DataConfig, TaskConfig, PipelineConfig, ConstraintConfig, FineTuningConfig, RuntimeConfig)
SHARED_OPTIONS = FIT_OPTIONS | SCORE_OPTIONS | READ_OPTIONS | FORMAT_OPTIONS


def parse_sections(function):
    """Return the body of each section of a numpydoc docstring, by title."""
    _, *parts = re.split(r"^(\w+)\n-{3,}\n", inspect.getdoc(function), flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def parse_entries(section):
    """Return the description of each name in a section. An entry may have several names."""
    entries = re.findall(r"^(\S.*)\n((?:    .*\n|\n)+)", section + "\n", re.MULTILINE)
    return [(name.lstrip("*"), " ".join(text.split())) for names, text in entries for name in names.split(", ")]


def get_keywords(function):
    parameters = inspect.signature(function).parameters.values()
    return {parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_docstring_has_every_section_and_parameter(name):
    sections, signature = parse_sections(FUNCTIONS[name]), inspect.signature(FUNCTIONS[name])
    returns = set() if signature.return_annotation is None else {"Returns"}
    assert sections.keys() - {"Notes"} == {"Parameters", "Raises", "Examples"} | returns
    documented = [parameter for parameter, _ in parse_entries(sections["Parameters"])]
    assert sorted(documented) == sorted(signature.parameters.keys() - {"self"})
    assert all(issubclass(getattr(errors, error), fc.FieldcastError) for error, _ in parse_entries(sections["Raises"]))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_parameter_is_typed(name):
    signature = inspect.signature(FUNCTIONS[name])
    untyped = [parameter.name for parameter in signature.parameters.values() if parameter.annotation is parameter.empty]
    assert untyped in ([], ["self"])
    assert signature.return_annotation is not signature.empty


@pytest.mark.parametrize("name", FUNCTIONS)
def test_example_calls_the_function_with_its_own_parameters(name):
    examples = doctest.DocTestParser().get_examples(parse_sections(FUNCTIONS[name])["Examples"])
    tree = ast.parse("".join(example.source for example in examples))
    callee = name.replace("Model.", "model.") if name.startswith("Model.") else f"fc.{name}"
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and ast.unparse(node.func) == callee]
    assert calls
    keywords = {keyword.arg for call in calls for keyword in call.keywords if keyword.arg}
    assert keywords <= inspect.signature(FUNCTIONS[name]).parameters.keys()


@pytest.mark.parametrize("public_class", CLASSES)
def test_class_has_a_docstring(public_class):
    assert public_class.__doc__


def test_signatures_match_the_config_fields():
    fit_fields = {name for config in SHARED_CONFIGS for name in config.model_fields}
    assert get_keywords(fc.fit) == {*fit_fields, *SHARED_TRAINING_OPTIONS, "init", *READ_OPTIONS}
    assert get_keywords(fc.read) == ReadOptions.model_fields.keys() == (READ_OPTIONS | FORMAT_OPTIONS).keys()
    assert get_keywords(fc.evaluate) >= ScoreOptions.model_fields.keys()
    assert get_keywords(fc.pretrain) >= MaskingConfig.model_fields.keys()
    assert get_keywords(fc.Model.predict) >= PredictOptions.model_fields.keys()
    assert get_keywords(fc.forecast) >= get_keywords(fc.fit) | ScoreOptions.model_fields.keys()
    assert get_keywords(fc.compare) >= get_keywords(fc.fit) - {"checkpoint"} | ScoreOptions.model_fields.keys()
    assert get_keywords(fc.tune) >= get_keywords(fc.fit) - RUN_OPTIONS.keys()


@pytest.mark.parametrize(
    ("function", "options"),
    [(fc.fit, FIT_OPTIONS | RUN_OPTIONS), (fc.read, READ_OPTIONS | FORMAT_OPTIONS), (fc.evaluate, SCORE_OPTIONS)],
)
def test_docstring_matches_the_option_definitions(function, options):
    descriptions = dict(parse_entries(parse_sections(function)["Parameters"]))
    assert [name for name, option in options.items() if not descriptions[name].startswith(option.description)] == []


def test_every_command_line_option_is_a_parameter():
    handled_by_command = {"data", "source", "output", "as_json", "config"}
    for name, command in typer.main.get_command(app).commands.items():
        function = fc.Model.predict if name == "predict" else FUNCTIONS.get(name.replace("-", "_"))
        if function is None:
            continue
        names = {parameter.name for parameter in command.params} - handled_by_command
        if isinstance(next((item for item in command.params if item.name == "model"), None), TyperArgument):
            names -= {"model", "device"}  # the command loads the model
        expected = {"report"} if name == "compare" else set()  # `Ranking.write_report`
        assert names - inspect.signature(function).parameters.keys() == expected, name


@pytest.fixture(scope="module")
def persistence_model():
    return fc.fit(make_temperature(100), "persistence", horizon=1, calibration=False)


@pytest.mark.parametrize(
    "name",
    [
        "read",
        "inspect",
        "fit",
        "forecast",
        "compare",
        "tune",
        "evaluate",
        "backtest",
        "Model.predict",
        "plot.by_location",
    ],
)
def test_every_shared_option_is_forwarded_to_its_validator(name, persistence_model):
    data, function = make_temperature(), FUNCTIONS[name]
    if name in ("read", "inspect"):
        arguments = [data]
    elif name in ("fit", "forecast", "compare", "tune"):
        arguments = [data, "linear"]
    else:
        arguments = [persistence_model, data]
    any_text_options = {"ignore_columns", "missing", "conserve"}  # they convert any value to a name
    for option in get_keywords(function) & SHARED_OPTIONS.keys() - any_text_options:
        with pytest.raises(fc.FieldcastError):
            function(*arguments, **{option: object()})


def test_none_cancels_a_read_option_of_the_fit():
    data = make_temperature()
    levels = data.expand_dims(level=[500, 850])
    model = fc.fit(levels, "persistence", horizon=1, calibration=False, select={"level": 850})
    xr.testing.assert_equal(model.predict(data, select=None), model.predict(levels))


def test_none_cancels_the_amounts_of_the_fit():
    data = xr.ones_like(make_temperature(96))
    model = fc.fit(data, "persistence", horizon=1, resample="2h", amounts="t2m")
    assert model.predict(data)["t2m"].max() == 2
    assert model.predict(data, amounts=None)["t2m"].max() == 1


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda data, model: fc.read(data, resampel="1D"), "read has no option 'resampel'.\nDid you mean 'resample'?"),
        (lambda data, model: fc.fit(data, "linear", horizn=3), "Did you mean 'horizon'?"),
        (lambda data, model: fc.forecast(data, "linear", holdot=0.1), "Did you mean 'holdout'?"),
        (lambda data, model: fc.evaluate(model, data, metrcs="acc"), "Did you mean 'metrics'"),
        (
            lambda data, model: model.predict(data, quantile=0.5),
            "predict has no option 'quantile'.\nDid you mean 'quan",
        ),
        (lambda data, model: model.predict(data, zzz=1), "Remove `zzz`."),
        (lambda data, model: fc.fit(data, "linear", order=(1, 0, 0)), "These models do: star, starima"),
        (lambda data, model: fc.fit(data, "linear", learning_rate=0.1), "a setting of the networks"),
        (lambda data, model: fc.fit(data, "linear", width=8), "These models do: "),
    ],
)
def test_unknown_option_error_is_short_and_specific(call, expected, persistence_model):
    with pytest.raises(errors.OptionError, match=re.escape(expected)) as error_info:
        call(make_temperature(), persistence_model)
    assert len(str(error_info.value)) < 160


@pytest.mark.parametrize(
    "function",
    [fc.evaluate, fc.backtest, fc.explain, fc.fill, fc.plot.by_location, fc.plot.calibration, fc.plot.residuals],
)
def test_model_name_is_rejected_where_a_fitted_model_is_required(function):
    with pytest.raises(fc.FieldcastError, match="takes a fitted model, not a str"):
        function("linear", make_temperature())


def test_model_plot_accepts_read_options():
    model = fc.fit(make_temperature(100), "persistence", horizon=1, calibration=False)
    with pytest.raises(fc.FieldcastError, match="nothing to score"):
        fc.plot.by_location(model, make_temperature(), period="2020-01-01/2020-01-03")


def test_forecast_result_repr_includes_the_verdict():
    result = fc.forecast(make_temperature(), "linear", horizon=2)
    assert isinstance(result, fc.ForecastResult)
    assert result.verdict[0].startswith("Over all leads, the RMSE of linear is")
    assert result.verdict[0] in repr(result)


def test_forecast_hashes_the_frames_of_each_split_once(monkeypatch):
    passes, fingerprints = [], leakage._hash_frames
    monkeypatch.setattr(leakage, "_hash_frames", lambda record: passes.append(record.n_clips) or fingerprints(record))
    clips = np.random.default_rng(0).normal(size=(20, 6, 3, 3))
    fc.forecast(clips, "linear", axes="sample,time,y,x", history=3, horizon=2)
    assert passes == [17, 20]
