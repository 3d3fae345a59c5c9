"""The commands for experiments and example data: `reproduce`, `demo` and `moving-mnist`."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import fieldcast as fc
from fieldcast.cli.app import ALLOW_UNKNOWN_OPTIONS, PROGRESS_DEFAULTS, JsonFlag, OutputOption, app
from fieldcast.cli.options import get_command_line, with_options
from fieldcast.cli.output import print_json, print_output, print_written_paths
from fieldcast.core.options import EXPERIMENT_OPTIONS, READ_OPTIONS, Option, OptionGroup

_DEMO_DIRECTORY = Path("fieldcast-demo")
_LIST_ARGUMENT = "list"
_REPRODUCE_OPTIONS: OptionGroup = {
    "small": Option(bool, "Narrow networks, small frames and few steps, for two cores.", default_text="off"),
    "models": Option(list[str], "Comma-separated rows to run.", default_text="all"),
    "seeds": Option(int, "Number of fits of each network.", default_text="1, or 3 with --small"),
    "checkpoint": Option(str, "A directory for completed rows and training checkpoints. Repeat the command to resume."),
    **EXPERIMENT_OPTIONS,
}
_REPRODUCE_EPILOG = (
    "Any other --option VALUE, such as --compile true, is passed to the readers or to each row that accepts it."
)


@app.command(**ALLOW_UNKNOWN_OPTIONS, epilog=_REPRODUCE_EPILOG)
@with_options(_REPRODUCE_OPTIONS, READ_OPTIONS)
def reproduce(
    data: Annotated[
        list[str],
        typer.Argument(
            default_factory=lambda: [_LIST_ARGUMENT],
            metavar="[NAME]",
            help="A recipe name. If omitted, list the recipes and the data that they require.",
            show_default=False,
        ),
    ],
    options: dict[str, Any],
    source: Annotated[
        list[str] | None, typer.Option("--data", help="Input files, directories or globs.", show_default=False)
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A JSON or CSV file for the results.", show_default=False)
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Run a paper's experiment, and compare its scores with the published ones."""
    from fieldcast.cli.views.experiments import describe_recipes, describe_reproduction

    name, *extra_paths = data  # if the shell expanded a --data glob, all files but the first arrive here
    if name == _LIST_ARGUMENT:
        recipes = fc.reproduce()
        return print_json(recipes=recipes) if as_json else print_output(*describe_recipes(recipes))
    paths = [*(source or ()), *extra_paths]
    announce = partial(print, file=sys.stderr)
    result = fc.reproduce(name, paths or None, output=output, announce=announce, **PROGRESS_DEFAULTS | options)
    if as_json:
        return print(result.to_json())
    print_output(*describe_reproduction(result))
    print_written_paths(output)


@app.command()
def demo(
    output_directory: Annotated[Path, typer.Option("--output", "-o", help="The output directory.")] = _DEMO_DIRECTORY,
    time_budget: Annotated[float, typer.Option(help="Seconds for the fit.")] = 50,
) -> None:
    """Forecast simulated temperatures, and write a report."""
    from fieldcast.api.demo import run_demo
    from fieldcast.cli.views.scores import describe_scores

    print_output("The data is simulated: hourly temperature with terrain, a daily cycle, moving weather and a sea.\n")
    result, paths = run_demo(output_directory, time_budget, get_command_line())
    print_output(*describe_scores(result.scores), *result.notes)
    print_written_paths(*paths)


@app.command()
def moving_mnist(
    output: OutputOption,
    source: Annotated[
        list[str] | None,
        typer.Argument(help="MNIST: IDX files or their directory, mnist.npz or a CSV file. [default: download it]"),
    ] = None,
    split: Annotated[str, typer.Option(help="train or test, which use disjoint sets of digits.")] = "train",
    clips: Annotated[int, typer.Option(help="Number of clips.")] = 10_000,
    frames: Annotated[int, typer.Option(help="Number of frames per clip.")] = 20,
    digits: Annotated[int, typer.Option(help="Number of digits per clip.")] = 2,
    size: Annotated[int, typer.Option(help="Width and height of a frame, in pixels.")] = 64,
    seed: Annotated[int, typer.Option(help="Random seed for generating clips from the digits.")] = 0,
) -> None:
    """Write clips of Moving MNIST to a NetCDF file."""
    from fieldcast.data.datasets.moving_mnist import save_clips

    dataset = fc.moving_mnist(
        source or None, split=split, clips=clips, frames=frames, digits=digits, size=size, seed=seed
    )
    save_clips(dataset, output)
    print_output(f"Wrote {output}: {clips} {split} clips of {frames} frames.")
