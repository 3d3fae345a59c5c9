"""The Typer application, and the arguments and file checks that its commands share."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fieldcast.core.errors import FileError, OptionError
from fieldcast.runtime.atomic_write import expand_user_path

if TYPE_CHECKING:
    from fieldcast.api.model import Model


app = typer.Typer(
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
)

DataArgument = Annotated[
    list[str],
    typer.Argument(help="Grids or station tables: files, directories or globs.", show_default=False),
]
ModelFileArgument = Annotated[Path, typer.Argument(help="A file from `fieldcast fit`.", show_default=False)]
OutputOption = Annotated[Path, typer.Option("--output", "-o", help="The file to write.", show_default=False)]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print the results as JSON.")]

ALLOW_UNKNOWN_OPTIONS: dict[str, Any] = {"context_settings": {"ignore_unknown_options": True}}
PROGRESS_DEFAULTS: dict[str, Any] = {"progress": True}
FIT_EPILOG = "Any other --option VALUE is passed to the readers or to the model; see `fieldcast models NAME`."


def check_inputs_not_overwritten(output: Path, inputs: list[Any], options: dict[str, Any]) -> None:
    """Raise if writing `output` would overwrite one of `inputs` or a file named in `options`."""
    # Imported here so that `--help` does not load the readers.
    from fieldcast.io.paths import validate_no_overlap
    from fieldcast.training.input_paths import collect_input_paths

    validate_no_overlap(output, collect_input_paths(inputs, options))


def load_model_argument(path: Path, data: list[str], output: Path | None, options: dict[str, Any]) -> "Model":
    """Load the model at `path`, and check that `output` overwrites no input.

    Removes `device` from `options` and loads the model onto that device.
    """
    from fieldcast.api.model import load

    if "model" in options:
        raise OptionError(
            "model is not an option of this command, which takes a model file.\nPass its path before the data."
        )
    model = load(path, device=options.pop("device", None) or "auto")
    if output is not None:
        check_inputs_not_overwritten(output, [*data, str(path)], options)
    return model


def validate_output_paths(paths: Iterable[object], inputs: list[Any], options: dict[str, Any]) -> list[Path]:
    """Return the `paths` that are not None, after checking that they are distinct and overwrite no input."""
    output_paths = [Path(str(path)) for path in paths if path is not None]
    resolved_paths = [expand_user_path(path).resolve() for path in output_paths]
    for path, resolved_path in zip(output_paths, resolved_paths, strict=True):
        if resolved_paths.count(resolved_path) > 1:
            raise FileError(f"Cannot write {path}: two outputs have the same path.\nUse a distinct path for each.")
        check_inputs_not_overwritten(path, inputs, options)
    return output_paths
