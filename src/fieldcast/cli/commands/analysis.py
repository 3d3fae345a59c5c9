"""The commands that describe data and models: `inspect`, `identify`, `explain` and `models`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import fieldcast as fc
from fieldcast.cli.app import (
    ALLOW_UNKNOWN_OPTIONS,
    FIT_EPILOG,
    PROGRESS_DEFAULTS,
    DataArgument,
    JsonFlag,
    ModelFileArgument,
    app,
    load_model_argument,
    validate_output_paths,
)
from fieldcast.cli.options import DEVICE_OPTIONS, PROGRESS_OPTIONS, complete_model_names, with_options
from fieldcast.cli.output import print_json, print_output, print_written_paths
from fieldcast.core.options import (
    FIT_OPTIONS,
    MODEL_INPUT_OPTIONS,
    READ_OPTIONS,
    STARIMA_OPTIONS,
    Option,
    OptionGroup,
    select_options,
)
from fieldcast.runtime.atomic_write import check_writable

_IDENTIFY_OPTIONS: OptionGroup = {
    "model": Option(str, "star, starima, gstar or gstarima.", default_text="gstarima"),
    **select_options(FIT_OPTIONS, "target", "covariates", "known", "climatology"),
    **STARIMA_OPTIONS,
    "lags": Option(
        int, "Time lags in the STACF, the STPACF and the whiteness test.", default_text="10, or as the model needs"
    ),
    "classical": Option(
        bool, "Use the textbook bands and tests, which assume independent locations.", default_text="off"
    ),
    "plot": Option(str, "A .png, .pdf or .svg file for the STACF, the STPACF and the residuals."),
}
_EXPLAIN_OPTIONS: OptionGroup = {
    "at": Option(
        str, "The location: LAT,LON or Y,X; a station name; or zero-based indices, as row=3,column=5 or index=3."
    ),
    "lead": Option(int, "The step to explain; 1 is the one after the data.", default_text="1"),
    "target": Option(str, "Which target, if the model has several. A level is written as in t[level=850]."),
    "method": Option(str, "integrated-gradients or occlusion.", default_text="the first where it applies"),
    "sample": Option(int, "The zero-based clip index, if the data has several clips."),
    "max_forecasts": Option(
        int, "Maximum number of forecasts for occlusion.", default_text="from the size of the data"
    ),
}


@app.command(**ALLOW_UNKNOWN_OPTIONS)
@with_options(READ_OPTIONS)
def inspect(data: DataArgument, options: dict[str, Any], as_json: JsonFlag = False) -> None:
    """Show the variables, time axis and grid of your data."""
    from fieldcast.cli.views.data_summary import describe_data

    summary = fc.inspect(data, **options)
    if as_json:
        return print_json(**summary)
    print_output(*describe_data(summary, data, options))


@app.command(**ALLOW_UNKNOWN_OPTIONS, epilog=FIT_EPILOG)
@with_options(_IDENTIFY_OPTIONS, READ_OPTIONS)
def identify(
    data: DataArgument,
    options: dict[str, Any],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A file to save the model to.", show_default=False)
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Choose, fit and test a space-time ARIMA model."""
    from fieldcast.cli.views.identification import describe_identification, serialize_identification

    output_paths = validate_output_paths([options.get("plot"), output], data, options)
    if output is not None:
        check_writable(output)
    identification = fc.identify(data, **options)
    if output is not None:
        identification.model.save(output)
    if as_json:
        return print_json(**serialize_identification(identification), output=output)
    print_output(*describe_identification(identification))
    print_written_paths(*output_paths)


@app.command(**ALLOW_UNKNOWN_OPTIONS)
@with_options(_EXPLAIN_OPTIONS, DEVICE_OPTIONS, PROGRESS_OPTIONS, MODEL_INPUT_OPTIONS)
def explain(
    model: ModelFileArgument,
    data: DataArgument,
    options: dict[str, Any],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A figure (.png, .pdf, .svg), or every effect (.nc).", show_default=False),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Attribute a forecast to past cells, lags and variables."""
    from fieldcast.api.explanation import check_explanation_output
    from fieldcast.cli.views.models import serialize_explanation

    at = options.pop("at", None)  # removed so that the overwrite check does not treat it as a path
    if "target" in options:
        # Restore the commas within a label, as in t[member=1, level=850].
        options["target"] = ", ".join(options["target"])
    fitted_model = load_model_argument(model, data, output, options)
    if output is not None:
        check_explanation_output(output)
    explanation = fc.explain(fitted_model, data, at=at, **PROGRESS_DEFAULTS | options)
    if output is not None:
        explanation.save(output)
    if as_json:
        return print_json(**serialize_explanation(explanation), output=output)
    print_output(*explanation.sentences)
    print_written_paths(output)


@app.command()
def models(
    name: Annotated[
        str | None,
        typer.Argument(
            help="List the settings of this model.", show_default=False, autocompletion=complete_model_names
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """List the models, or the settings of one."""
    from fieldcast.cli.views.models import build_catalog_table

    table = build_catalog_table(fc.models(name))
    if as_json:
        return print_json(settings=table) if name else print_json(models=table)
    print_output(table if table.rows else f"{name} has no model-specific settings.")
