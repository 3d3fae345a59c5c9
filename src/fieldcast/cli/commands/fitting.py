"""The commands that fit a model: `fit`, `forecast`, `pretrain` and `tune`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import fieldcast as fc
from fieldcast.cli.app import (
    ALLOW_UNKNOWN_OPTIONS,
    FIT_EPILOG,
    PROGRESS_DEFAULTS,
    DataArgument,
    JsonFlag,
    OutputOption,
    app,
    check_inputs_not_overwritten,
)
from fieldcast.cli.options import MODEL_OPTIONS, QUANTILE_OPTIONS, get_command_line, with_options
from fieldcast.cli.output import print_json, print_output, print_written_paths
from fieldcast.core.errors import FieldcastError, OptionError, format_list
from fieldcast.core.options import (
    FIT_OPTIONS,
    MASKING_OPTIONS,
    READ_OPTIONS,
    RUN_OPTIONS,
    SCORE_OPTIONS,
    SEASON_OPTIONS,
    Option,
    OptionGroup,
    exclude_options,
    select_options,
)
from fieldcast.runtime.atomic_write import check_writable
from fieldcast.runtime.process_group import is_main_process

if TYPE_CHECKING:
    from fieldcast.api.model import Model

_FORECAST_OPTIONS: OptionGroup = {
    "holdout": Option(float, "The final fraction of the steps, held out for scoring.", default_text="0.15"),
    "report": Option(str, "An HTML file for the verdict, the scores and the maps."),
    "gif": Option(str, "A GIF file for the forecast's maps, lead by lead."),
    "regions": Option(str, "A GeoJSON file of polygons, whose means are mapped in the report and the GIF."),
}
_PRETRAIN_OPTIONS: OptionGroup = {
    "model": Option(str, "A network from `fieldcast models`."),
    **MASKING_OPTIONS,
    "baseline": Option(str, "What the network will correct once it is fine-tuned, or none.", default_text="linear"),
    **exclude_options(FIT_OPTIONS, "baseline", "calibration", "init", "freeze", "unrelated"),
}
_TUNE_OPTIONS: OptionGroup = {
    "model": Option(str, "A name from `fieldcast models`, other than auto."),
    "trials": Option(int, "Total number of trials, including those already in --study.", default_text="30"),
    "time_budget": Option(float, "Seconds for the entire search.", default_text="no limit"),
    "trial_budget": Option(float, "Seconds for each fit of a network.", default_text="an equal part of --time-budget"),
    "study": Option(str, "A JSON file that records each trial. Repeat the command to resume from it."),
    "space": Option(list[str], "A search range, as in width=16,32 or learning_rate=1e-4:1e-2:log. May be repeated."),
    "selection": Option(
        float, "The fraction of the steps before the holdout used to score trials.", default_text="0.2"
    ),
    "holdout": Option(float, "The final fraction of the steps, used to test the best trial.", default_text="0.15"),
}


@app.command(**ALLOW_UNKNOWN_OPTIONS, epilog=FIT_EPILOG)
@with_options(MODEL_OPTIONS, FIT_OPTIONS, RUN_OPTIONS, READ_OPTIONS)
def fit(data: DataArgument, output: OutputOption, options: dict[str, Any], as_json: JsonFlag = False) -> None:
    """Fit a model on all of the data, and save it."""
    from fieldcast.cli.views.models import describe_model, serialize_model

    model = _train_and_save(fc.fit, data, output, options)
    if as_json:
        return print_json(model=model.name, output=output, **serialize_model(model))
    print_output(*describe_model(model), f"Wrote {output}: {model.name}, fitted on {model.period}.")


@app.command(**ALLOW_UNKNOWN_OPTIONS, epilog=FIT_EPILOG)
@with_options(
    MODEL_OPTIONS,
    FIT_OPTIONS,
    _FORECAST_OPTIONS,
    SCORE_OPTIONS,
    SEASON_OPTIONS,
    QUANTILE_OPTIONS,
    select_options(FIT_OPTIONS, "seed"),
    RUN_OPTIONS,
    READ_OPTIONS,
)
def forecast(data: DataArgument, output: OutputOption, options: dict[str, Any], as_json: JsonFlag = False) -> None:
    """Fit, score against the baselines, and forecast the next steps."""
    from fieldcast.cli.views.forecasts import describe_forecast
    from fieldcast.cli.views.scores import describe_scores, serialize_scores

    figure_paths = {kind: options[kind] for kind in ("report", "gif") if options.get(kind) is not None}
    options["command"] = get_command_line()
    result = fc.forecast(data, output=output, **PROGRESS_DEFAULTS | options)
    written_paths = {kind: path for kind, path in figure_paths.items() if kind not in result.failures}
    if as_json:
        summary = {"scores": serialize_scores(result.scores), "notes": result.notes, "failures": result.failures}
        print_json(model=result.model.name, output=output, **written_paths, **summary)
    else:
        print_output(*describe_scores(result.scores), *result.notes)
        print_output(f"Wrote {output}: {describe_forecast(result.forecast)}.")
        print_written_paths(*written_paths.values())
    if result.failures:
        raise FieldcastError(
            f"The {format_list(result.failures)} could not be produced.\nThe forecast itself is in {output}."
        )


@app.command(**ALLOW_UNKNOWN_OPTIONS, epilog=FIT_EPILOG)
@with_options(_PRETRAIN_OPTIONS, RUN_OPTIONS, READ_OPTIONS)
def pretrain(data: DataArgument, output: OutputOption, options: dict[str, Any], as_json: JsonFlag = False) -> None:
    """Train a network to reconstruct masked values.

    The result cannot forecast: use it to initialize a network with `fit --init`.
    """
    from fieldcast.cli.views.models import describe_model, serialize_model

    if options.get("model") is None:
        raise OptionError("--model is required.\nSpecify a network from `fieldcast models`, as in --model unet.")
    model = _train_and_save(fc.pretrain, data, output, options)
    if as_json:
        return print_json(model=model.name, output=output, **serialize_model(model))
    print_output(*describe_model(model))
    print_output(f"Wrote {output}: {model.name}, pretrained on {model.period}. Pass it to `fit` as --init.")


@app.command(**ALLOW_UNKNOWN_OPTIONS, epilog=FIT_EPILOG)
@with_options(MODEL_OPTIONS, FIT_OPTIONS, _TUNE_OPTIONS, READ_OPTIONS)
def tune(
    data: DataArgument,
    options: dict[str, Any],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A TOML file for the best options.", show_default=False)
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Search for a model's best options.

    The best trial is compared with the defaults on a holdout that no trial used.
    """
    from fieldcast.cli.views.models import describe_tuning

    result = fc.tune(data, output=output, **PROGRESS_DEFAULTS | options)
    if as_json:
        return print_json(
            best=result.best, winner=result.winner, trials=result.trials, holdout=result.holdout, notes=result.notes
        )
    print_output(*describe_tuning(result))
    if output is not None:
        print_output(f"Wrote {output}: use it with --config.")


def _train_and_save(train: Callable[..., "Model"], data: list[str], output: Path, options: dict[str, Any]) -> "Model":
    """Call `train` and save its model to `output`. Under torchrun, only the main process saves it."""
    from fieldcast.io.overwrite import validate_no_data_file

    check_inputs_not_overwritten(output, data, options)
    if is_main_process():
        check_writable(output)
        validate_no_data_file(output)
    model = train(data, **PROGRESS_DEFAULTS | options)
    if is_main_process():
        model.save(output)
    return model
