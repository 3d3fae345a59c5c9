"""The commands that apply a saved model or its forecast: `predict`, `backtest`, `fill`, `products` and `export`."""

import gc
from typing import Annotated, Any

import typer

import fieldcast as fc
from fieldcast.cli.app import (
    ALLOW_UNKNOWN_OPTIONS,
    PROGRESS_DEFAULTS,
    DataArgument,
    JsonFlag,
    ModelFileArgument,
    OutputOption,
    app,
    check_inputs_not_overwritten,
    load_model_argument,
)
from fieldcast.cli.options import (
    CLUSTER_OPTIONS,
    DEVICE_OPTIONS,
    MEMBER_SEED_OPTIONS,
    PROGRESS_OPTIONS,
    QUANTILE_OPTIONS,
    with_options,
)
from fieldcast.cli.output import print_json, print_output
from fieldcast.core.errors import OptionError
from fieldcast.core.options import (
    MODEL_INPUT_OPTIONS,
    READ_OPTIONS,
    SAMPLER_OPTIONS,
    Option,
    OptionGroup,
    exclude_options,
)
from fieldcast.core.text import format_count

_PREDICT_OPTIONS: OptionGroup = {
    "horizon": Option(int, "Number of steps to forecast; may exceed the fitted horizon.", default_text="as fitted"),
    "at": Option(str, "A table of locations and their coordinates, to krige the forecast to."),
}


_BACKTEST_OPTIONS: OptionGroup = {
    "every": Option(int, "Keep every n-th forecast.", default_text="1"),
    "quantiles": QUANTILE_OPTIONS["quantiles"],
}
_FILL_OPTIONS: OptionGroup = {
    "members": Option(int, "Also write this many imputed records, each a single sample.", default_text="none"),
    "max_gap": Option(
        int, "The longest gap, in steps, to insert into the time axis.", default_text="history + horizon"
    ),
}
_PRODUCT_OPTIONS: OptionGroup = {
    "target": Option(list[str], "Comma-separated targets.", default_text="all that have members"),
    "above": Option(list[str], "Thresholds for exceedance probabilities, as in 25,30, or for one target t2m=25,30."),
    "below": Option(list[str], "Thresholds for non-exceedance probabilities."),
    "reference": Option(
        list[str], "Past data, for anomalies and tercile probabilities: a file, directory or quoted glob."
    ),
    "reference_period": Option(str, "The part of the reference to use, as in 1991/2020.", default_text="all"),
    "window": Option(int, "Days on each side of a date that count as its season.", default_text="15"),
    "domain": Option(bool, "A region of all locations. With any region, all products are of regional means."),
    "boxes": Option(list[str], "A region NAME=WEST,SOUTH,EAST,NORTH. May be repeated."),
    "groups": Option(list[str], "A region NAME=STATION,STATION,... May be repeated."),
    "mask": Option(str, "A file, or a coordinate of the forecast, with weights from 0 to 1 or a code for each region."),
    "mask_variable": Option(str, "The variable in the mask's file.", default_text="the only one"),
    "polygons": Option(str, "A GeoJSON file of regions."),
    "name_property": Option(str, "The property that names each polygon.", default_text="name, or the like"),
    "quantiles": Option(list[str], "Levels of the regional means.", default_text="0.05,0.5,0.95"),
}
_REFERENCE_READ_OPTIONS = exclude_options(READ_OPTIONS, "variables", "period")
ForecastArgument = Annotated[
    list[str], typer.Argument(metavar="FORECAST", help="A file from `predict --members`.", show_default=False)
]


@app.command(**ALLOW_UNKNOWN_OPTIONS)
@with_options(
    _PREDICT_OPTIONS, QUANTILE_OPTIONS, MEMBER_SEED_OPTIONS, SAMPLER_OPTIONS, DEVICE_OPTIONS, MODEL_INPUT_OPTIONS
)
def predict(
    model: ModelFileArgument,
    data: DataArgument,
    output: OutputOption,
    options: dict[str, Any],
    as_json: JsonFlag = False,
) -> None:
    """Forecast the steps after the data with a saved model."""
    gc.set_threshold(100_000)  # imports dominate the run time, and allocate many objects but no garbage
    from fieldcast.cli.views.forecasts import describe_forecast
    from fieldcast.io.write import check_output, write

    check_output(output)
    fitted_model = load_model_argument(model, data, output, options)
    forecast = fitted_model.predict(data, **options)
    write(forecast, output)
    if as_json:
        return print_json(model=fitted_model.name, output=output, steps=forecast.sizes["time"])
    print_output(f"Wrote {output}: {describe_forecast(forecast)}.")


@app.command(**ALLOW_UNKNOWN_OPTIONS)
@with_options(_BACKTEST_OPTIONS, DEVICE_OPTIONS, CLUSTER_OPTIONS, MODEL_INPUT_OPTIONS)
def backtest(
    model: ModelFileArgument,
    data: DataArgument,
    output: OutputOption,
    options: dict[str, Any],
    as_json: JsonFlag = False,
) -> None:
    """Write a saved model's forecasts from many past initialization times.

    Forecasts start at every step outside the training data, and are indexed by init_time and lead_time.
    """
    from fieldcast.cli.views.forecasts import format_time_range

    fitted_model = load_model_argument(model, data, output, options)
    hindcasts = fc.backtest(fitted_model, data, output=output, **options)
    forecast_count, lead_count = hindcasts.sizes["init_time"], hindcasts.sizes["lead_time"]
    if as_json:
        return print_json(model=fitted_model.name, output=output, forecasts=forecast_count, steps=lead_count)
    period = format_time_range(hindcasts["init_time"])
    print_output(f"Wrote {output}: {forecast_count} forecasts of {lead_count} steps, with init_time {period}.")


@app.command(**ALLOW_UNKNOWN_OPTIONS)
@with_options(
    _FILL_OPTIONS, MEMBER_SEED_OPTIONS, SAMPLER_OPTIONS, DEVICE_OPTIONS, PROGRESS_OPTIONS, MODEL_INPUT_OPTIONS
)
def fill(
    model: ModelFileArgument,
    data: DataArgument,
    output: OutputOption,
    options: dict[str, Any],
    as_json: JsonFlag = False,
) -> None:
    """Impute missing values in a record with a generative model.

    Takes a saved diffusion or flow-matching model, and compares its error with that of temporal interpolation.
    """
    from fieldcast.cli.views.forecasts import describe_imputation_skill
    from fieldcast.inference.imputed_dataset import SKILL_ATTRIBUTES
    from fieldcast.io.write import check_output, write

    check_output(output)
    fitted_model = load_model_argument(model, data, output, options)
    filled = fc.fill(fitted_model, data, **PROGRESS_DEFAULTS | options)
    write(filled, output)
    counts = {name: int(filled[f"{name}_filled"].sum()) for name in fitted_model.schema.roles.targets}
    attrs = {name: filled[f"{name}_filled"].attrs for name in counts}
    skill = {
        name: {key: statistics[key] for key in SKILL_ATTRIBUTES}
        for name, statistics in attrs.items()
        if SKILL_ATTRIBUTES[0] in statistics
    }
    if as_json:
        return print_json(model=fitted_model.name, output=output, filled=counts, skill=skill)
    totals = ", ".join(f"{count:,} values of {name}" for name, count in counts.items())
    print_output(*describe_imputation_skill(skill), f"Wrote {output}: filled {totals}.")


@app.command(**ALLOW_UNKNOWN_OPTIONS, epilog="The options for reading apply to the reference.")
@with_options(_PRODUCT_OPTIONS, _REFERENCE_READ_OPTIONS)
def products(data: ForecastArgument, output: OutputOption, options: dict[str, Any], as_json: JsonFlag = False) -> None:
    """Derive probabilities and means from an ensemble forecast.

    Computes threshold exceedance probabilities, tercile probabilities, anomalies and regional means.
    """
    from fieldcast.cli.views.forecasts import describe_forecast
    from fieldcast.io.write import check_output, write

    if len(data) > 1:
        raise OptionError(
            f"products takes one forecast, but {data[1]} follows {data[0]}.\nPut a glob for --reference in quotes."
        )
    check_output(output)
    check_inputs_not_overwritten(output, data, options)
    result = fc.products(data[0], **options)
    write(result, output)
    regions = result["region"].values.tolist() if "region" in result.dims else []
    if as_json:
        period = result.attrs.get("reference_period")
        return print_json(output=output, variables=list(result.data_vars), regions=regions, reference_period=period)
    region_note = f", in {format_count(len(regions), 'region')}" if regions else ""
    print_output(f"Wrote {output}: {describe_forecast(result)}{region_note}.")


@app.command()
def export(model: ModelFileArgument, output: OutputOption, as_json: JsonFlag = False) -> None:
    """Write a saved model as an ONNX graph.

    The file is written only if onnxruntime reproduces the model's forecast from it.
    """
    from fieldcast.cli.views.models import describe_graph

    fitted_model = fc.load(model, device="cpu")
    check_inputs_not_overwritten(output, [str(model)], {})
    metadata = fc.export(fitted_model, output)
    if as_json:
        return print_json(output=output, **metadata)
    print_output(*describe_graph(metadata))
    print_output(
        f"Wrote {output}: {fitted_model.name}. Under onnxruntime it differs from the model by at most "
        f"{metadata['disagreement']:.0e} standard deviations of the anomalies."
    )
