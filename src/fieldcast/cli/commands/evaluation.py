"""The commands that score models: `evaluate` and `compare`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import fieldcast as fc
from fieldcast.cli.app import (
    ALLOW_UNKNOWN_OPTIONS,
    PROGRESS_DEFAULTS,
    DataArgument,
    JsonFlag,
    ModelFileArgument,
    app,
    load_model_argument,
    validate_output_paths,
)
from fieldcast.cli.options import CLUSTER_OPTIONS, DEVICE_OPTIONS, get_command_line, with_options
from fieldcast.cli.output import print_json, print_output, print_written_paths
from fieldcast.core.errors import OptionError
from fieldcast.core.options import (
    FIT_OPTIONS,
    MODEL_INPUT_OPTIONS,
    READ_OPTIONS,
    SCORE_OPTIONS,
    SEASON_OPTIONS,
    Option,
    OptionGroup,
    exclude_options,
    select_options,
)

_BREAKDOWN_OPTIONS: OptionGroup = {
    "by": Option(str, "lead, season, location or wavelength.", default_text="lead; location for -o NAME.nc"),
    "by_lead": Option(bool, "Report each lead separately in the output.", default_text="on"),
}


_INTERRUPTED_EXIT_CODE = 130
_COMPARE_OPTIONS: OptionGroup = {
    "models": Option(list[str], "Comma-separated names from `fieldcast models`, or external forecast files."),
    "holdout": Option(float, "The final fraction of the steps, held out for scoring.", default_text="0.15"),
    "folds": Option(int, "Number of folds in the holdout. Models are refitted before each.", default_text="1"),
    "report": Option(str, "An HTML file for the verdict and the scores."),
    "backtest": Option(str, "A .nc or .zarr file for all the forecasts, over model, init_time and lead_time."),
    **exclude_options(FIT_OPTIONS, "calibration"),
    "time_budget": Option(float, "Seconds for each fit.", default_text="120, or none with --max-steps"),
}
_COMPARE_EPILOG = (
    "Any other --option VALUE is passed to the readers, or to the models that accept it. For per-model options, "
    'add a [models] table to --config, with lines like wide = ["mlp", {width = 128}].'
)


@app.command(**ALLOW_UNKNOWN_OPTIONS)
@with_options(SCORE_OPTIONS, _BREAKDOWN_OPTIONS, DEVICE_OPTIONS, CLUSTER_OPTIONS, MODEL_INPUT_OPTIONS)
def evaluate(
    model: ModelFileArgument,
    data: DataArgument,
    options: dict[str, Any],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A CSV file for the table, or .nc or .zarr for maps.", show_default=False),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Score a saved model on steps after those it was fitted on."""
    from fieldcast.api.evaluate import score_data
    from fieldcast.cli.views.scores import build_spectrum_tables, describe_scores, serialize_scores
    from fieldcast.evaluation.options import parse_breakdown
    from fieldcast.evaluation.scores import check_scores_output, is_csv_path, write_scores

    default_breakdown = "location" if output and not is_csv_path(output) else "lead"
    by = options["by"] = parse_breakdown(options.get("by") or default_breakdown)
    if output is not None:
        check_scores_output(output, by)
    elif by == "location":
        raise OptionError("Scores by location are too many to print.\nSpecify an output file, as in -o scores.nc.")
    by_lead = options.pop("by_lead", True)
    scores = score_data(load_model_argument(model, data, output, options), data, **options)
    if output is not None:
        write_scores(scores.by(by, by_lead), output)
    if as_json:
        return print_json(model=scores.model, scores=serialize_scores(scores), output=output)
    print_output(*describe_scores(scores))
    if by == "wavelength":
        print_output(*build_spectrum_tables(scores))
    if output is not None:
        print_output(f"Wrote {output}: the scores by {by}.")


@app.command(**ALLOW_UNKNOWN_OPTIONS, epilog=_COMPARE_EPILOG)
@with_options(
    _COMPARE_OPTIONS, SCORE_OPTIONS, SEASON_OPTIONS, select_options(FIT_OPTIONS, "seed"), CLUSTER_OPTIONS, READ_OPTIONS
)
def compare(
    data: DataArgument,
    options: dict[str, Any],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A CSV file for the table.", show_default=False)
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Rank several models under identical conditions.

    Each model is fitted with the same time budget and scored on the same held-out steps, together with persistence,
    climatology and linear.
    """
    from fieldcast.cli.views.scores import describe_ranking, serialize_ranking
    from fieldcast.evaluation.scores import check_scores_output, write_scores
    from fieldcast.model_selection.candidates import parse_candidates
    from fieldcast.reporting.output_paths import validate_figure_path

    if "model" in options:
        raise OptionError("compare does not accept --model.\nName the models with --models, as in --models var,gstar.")
    if options.get("by", "season") not in ("lead", "season"):
        raise OptionError(f"compare does not accept --by {options['by']}.\nUse --by season or --by lead.")
    models, report = _split_model_names(options.pop("models", None) or []), options.pop("report", None)
    inputs = [*data, *(candidate.external_forecast for candidate in parse_candidates(models))]
    paths = validate_output_paths([output, report, options.get("backtest")], inputs, options)
    if output is not None:
        check_scores_output(output)
    if report is not None:
        validate_figure_path("report", report)
    ranking = fc.compare(data, models, **PROGRESS_DEFAULTS | options)
    if as_json:
        print_json(**serialize_ranking(ranking))
    else:
        print_output(*describe_ranking(ranking))
    if output is not None:
        write_scores(ranking, output)
    if report is not None:
        ranking.write_report(report, command=get_command_line())
    if not as_json:
        print_written_paths(*paths)
    if ranking.interrupted:
        raise typer.Exit(_INTERRUPTED_EXIT_CODE)


def _split_model_names(models: Any) -> Any:
    """Split comma-separated model names into a list. A table from a TOML file is returned unchanged."""
    if not isinstance(models, list | str):
        return models
    items = [models] if isinstance(models, str) else models
    parts = [part for item in items for part in (item.split(",") if isinstance(item, str) else [item])]
    return [part.strip() if isinstance(part, str) else part for part in parts if part != ""]
