"""Generation of a command's options from their definitions, and parsing of the command line and of a TOML file."""

import inspect
import shlex
import sys
import tomllib
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from fieldcast.cli.app import check_inputs_not_overwritten
from fieldcast.core.errors import FileError, OptionError, UnknownOptionError, summarize_exception
from fieldcast.core.options import (
    FIT_OPTIONS,
    READ_OPTIONS,
    RUN_OPTIONS,
    SCORE_OPTIONS,
    Option,
    OptionGroup,
    define_list,
    select_options,
)
from fieldcast.runtime.atomic_write import expand_user_path


def complete_model_names(incomplete: str) -> list[str]:
    """Return shell completions for the last name in the comma-separated list `incomplete`.

    This runs on every Tab press, so it reads only the registry.
    """
    from fieldcast.forecasters.registry import MODELS

    prefix, comma, _ = incomplete.rpartition(",")
    return [f"{prefix}{comma}{name}" for name in MODELS]


COMPLETERS = dict.fromkeys(("model", "models", "baseline"), complete_model_names)
"""Shell completion callbacks, keyed by option name."""


type Command = Callable[..., None]

MODEL_OPTIONS: OptionGroup = {"model": Option(str, "A name from `fieldcast models`.", "auto")}
DEVICE_OPTIONS = select_options(FIT_OPTIONS, "device")
PROGRESS_OPTIONS = select_options(FIT_OPTIONS, "progress")
CLUSTER_OPTIONS = select_options(RUN_OPTIONS, "scheduler")
MEMBER_SEED_OPTIONS = select_options(SCORE_OPTIONS, "seed")
QUANTILE_OPTIONS: OptionGroup = {
    "quantiles": define_list("The quantile levels to forecast.", example="0.05,0.5,0.95"),
    "members": Option(int, "The number of ensemble members to sample."),
}
_CONFIG_OPTIONS: OptionGroup = {
    "config": Option(Path, "A TOML file of these options, except -o and --json. The command line overrides it.")
}
_RESERVED_NAMES = ("data", "source", "forecast", "output", "self")  # parameter names of the API functions
_LIST_OPTION_NAMES = {
    name for name, option in (FIT_OPTIONS | SCORE_OPTIONS | READ_OPTIONS).items() if option.is_comma_separated
}


def format_help(option: Option) -> str:
    """Return the help text of `option`: its description, an example and its default."""
    text = option.description
    if option.is_comma_separated:
        text += " Separate several with commas."
    if option.example:
        text += f" Example: {option.example}."
    if default := option.describe_default():
        text += f" [default: {default}]"
    return text


def _build_parameter(name: str, option: Option) -> inspect.Parameter:
    """Return the Typer parameter of `option`. It defaults to None, which is not forwarded to the Python API."""
    declaration = typer.Option(
        help=format_help(option),
        show_default=False,
        metavar="<list>" if option.cli_type == list[str] else None,
        autocompletion=COMPLETERS.get(name),
    )
    annotation: Any = Annotated[option.cli_type | None, declaration]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def with_options(*groups: OptionGroup) -> Callable[[Command], Command]:
    """Return a decorator that adds the option `groups` to a command.

    The command receives all options in its `options` dictionary, and only paths in `data`.
    """
    option_specs = {
        name: option for group in (*groups, _CONFIG_OPTIONS) for name, option in group.items() if option.cli_type
    }
    added_parameters = [_build_parameter(name, option) for name, option in option_specs.items()]

    def decorate(command: Command) -> Command:
        command_parameters = [
            parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != "options"
        ]

        @wraps(command)
        def run_command(data: list[str], **arguments: Any) -> None:
            explicit_options = {name: value for name in option_specs if (value := arguments.pop(name)) is not None}
            paths, settings = _split_arguments(data)
            config = explicit_options.pop("config", None)
            config_options = _read_config(config) if config else {}
            if config and arguments.get("output"):
                check_inputs_not_overwritten(arguments["output"], [config], {})
            options = {
                name: _parse_option_value(name, value)
                for name, value in (config_options | settings | explicit_options).items()
            }
            if reserved_names := [name for name in options if name in _RESERVED_NAMES]:
                raise OptionError(
                    f"{reserved_names[0]} is not an option.\nPass the data and the output as command-line arguments."
                )
            try:
                command(data=paths, options=options, **arguments)
            except UnknownOptionError as error:
                error.add_caller(f"fieldcast {command.__name__}", option_specs)
                raise

        run_command.__signature__ = inspect.Signature([*command_parameters, *added_parameters])  # type: ignore[attr-defined]
        run_command.__annotations__ = {
            parameter.name: parameter.annotation for parameter in (*command_parameters, *added_parameters)
        }
        return run_command

    return decorate


def get_command_line() -> str:
    """Return the running command as a shell-quoted string, for inclusion in a report."""
    return shlex.join(["fieldcast", *sys.argv[1:]])


def _parse_option_value(name: str, value: Any) -> Any:
    """Split `value` on commas if `name` is a list option, and otherwise convert "none" to None."""
    if name in _LIST_OPTION_NAMES:
        items = value if isinstance(value, list) else [value]
        return [part.strip() for item in items for part in str(item).split(",") if part.strip()]
    return None if isinstance(value, str) and value.lower() == "none" else value


def _split_arguments(arguments: list[str]) -> tuple[list[str], dict[str, Any]]:
    """Separate `arguments` into paths and model settings.

    A setting has the form `--width 64`, `--width=64`, `--stack-time` or `--no-stack-time`.
    """
    paths: list[str] = []
    settings: dict[str, Any] = {}
    pending_name = None
    for argument in arguments:
        if argument.startswith("--"):
            name, equals, value = argument[2:].partition("=")
            name = name.replace("-", "_")
            is_negated = name.startswith("no_") and not equals
            settings[name.removeprefix("no_") if is_negated else name] = value if equals else not is_negated
            pending_name = None if equals or is_negated else name
        elif pending_name:
            settings[pending_name], pending_name = argument, None
        elif argument.startswith("-"):
            raise OptionError(f"There is no option {argument}.\nUse the long form, as in --model; --help lists them.")
        else:
            paths.append(argument)
    if not paths:
        raise OptionError("No data was specified.\nPass its path before the options.")
    return paths, settings


def _read_config(path: Path) -> dict[str, Any]:
    """Read options from the TOML file at `path`, replacing hyphens in their names with underscores."""
    try:
        table = tomllib.loads(expand_user_path(path).read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise FileError(
            f'Cannot read {path}: {summarize_exception(error)}.\nIt should be TOML, with lines like model = "linear".'
        ) from error
    return {name.replace("-", "_"): value for name, value in table.items()}
