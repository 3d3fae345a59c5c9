"""The definition of each option that several functions share: its meaning, its default and its command-line type.

The config classes take their defaults from here, and the command line and the manual's options page are generated from
here. Importing pydantic would double the time of `fieldcast --help`, so this module uses only the standard library.
"""

from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Option:
    """One option. `description` serves Python, the command line and the manual alike."""

    cli_type: Any  # None if the command line passes the option through without listing it
    description: str
    default: Any = None  # the default of the config field
    default_text: str = ""  # describes a default that depends on the data or the model
    example: str = ""  # a value as written on the command line
    is_comma_separated: bool = False
    accepts_none: bool = False  # whether None is a value of its own, and so differs from omitting the option

    def describe_default(self) -> str:
        """Return the default as text, which is empty if the option is unset by default."""
        if self.default_text:
            return self.default_text
        if isinstance(self.default, bool):
            return "on" if self.default else "off"
        return str(self.default) if isinstance(self.default, int | float | str) else ""


type OptionGroup = dict[str, Option]


def select_options(group: OptionGroup, *names: str) -> OptionGroup:
    return {name: group[name] for name in names}


def exclude_options(group: OptionGroup, *names: str) -> OptionGroup:
    return {name: option for name, option in group.items() if name not in names}


def define_list(description: str, default_text: str = "", example: str = "") -> Option:
    """Return an option whose value is one item or several, which the command line separates by commas."""
    return Option(list[str], description, (), default_text, example, is_comma_separated=True)


FIT_OPTIONS: OptionGroup = {
    "target": define_list("The variables to forecast.", "the only candidate"),
    "covariates": define_list("Inputs that are observed only in the past."),
    "known": define_list("Inputs whose future values are known."),
    "static": define_list("Inputs that are constant in time."),
    "history": Option(int, "The number of past steps that the model reads.", default_text="from the time step"),
    "horizon": Option(int, "The number of steps to forecast.", default_text="from the time step"),
    "climatology": Option(
        bool, "Remove the trend and the cycles that the record can support.", True, "on for most models"
    ),
    "baseline": Option(
        str,
        "The forecast to correct: an external forecast or, for a network, a model's name or none.",
        default_text="linear for most networks",
        accepts_none=True,
    ),
    "preset": Option(str, "A network's configuration: auto, or a published one such as paper.", "auto"),
    "validation": Option(float, "The final fraction of the steps, on which a network is stopped and selected.", 0.15),
    "calibration": Option(bool, "Calibrate quantiles and members on out-of-sample errors.", True),
    "bounds": Option(
        None,
        "The lower and upper limit of all targets or of each named one, or off. Either side may be open.",
        "auto",
        "inferred from the data",
        "0,100 or rain=0:",
        accepts_none=True,
    ),
    "conserve": Option(None, "Conserve the area-weighted total of every target, or of those named.", False),
    "init": Option(str, "A fitted or pretrained network to fine-tune, or its path."),
    "freeze": Option(str, "The layers of `init` to freeze: body, a fraction of the first layers, or their names.", ()),
    "unrelated": Option(
        bool, "`init` was trained on unrelated data, such as a simulation, so shared dates are not leakage.", False
    ),
    "fresh": Option(None, "For simulated clips, a function from an epoch's number to that epoch's training clips."),
    "time_budget": Option(
        float, "Seconds for the entire fit.", default_text="120 for auto; otherwise until early stopping"
    ),
    "max_steps": Option(int, "The maximum number of optimizer steps for a network.", accepts_none=True),
    "batch_size": Option(
        int, "The number of windows per optimizer step.", default_text="fewer on larger grids", accepts_none=True
    ),
    "seed": Option(int, "The random seed.", 0),
    "device": Option(str, "Where a network runs: cpu, cuda, cuda:1 or mps. auto prefers a GPU.", "auto"),
    "progress": Option(
        bool, "Show a progress bar.", default_text="on in terminals and notebooks, and on the command line"
    ),
}

RUN_OPTIONS: OptionGroup = {
    "checkpoint": Option(str, "A directory for training checkpoints. Repeating the call resumes from it."),
    "scheduler": Option(str, "The address of a Dask scheduler to distribute the work on, or in Python a `Client`."),
}
"""The further options of a call that makes a single fit."""

MASKING_OPTIONS: OptionGroup = {
    "mask_ratio": Option(float, "The fraction of the tubes (patches over several steps) to mask.", 0.75),
    "mask_patch": Option(int, "The width of a tube on a grid, in cells.", 4),
    "mask_steps": Option(int, "The length of a tube, in steps.", default_text="a third of the history"),
}

STARIMA_OPTIONS: OptionGroup = {
    "order": Option(str, "The AR lags, differences and MA lags.", default_text="selected", example="1,0,1"),
    "weights": Option(str, "A kind of spatial weights, such as rook or knn, or a CSV file.", "auto"),
}

EXPERIMENT_OPTIONS: OptionGroup = {
    "epochs": Option(int, "The number of passes over the training data.", default_text="from the recipe"),
    **select_options(FIT_OPTIONS, "target", "device", "progress"),
}

SAMPLER_OPTIONS: OptionGroup = {
    "sampler": Option(str, "For a generative model: ddim, ddpm, midpoint or euler.", default_text="as fitted"),
    "sampling_steps": Option(int, "The number of sampler steps.", default_text="as fitted"),
    "draws": Option(int, "The number of samples to average, which must be even.", default_text="as fitted"),
}

SCORE_OPTIONS: OptionGroup = {
    "metrics": Option(
        list[str],
        "Additional metrics: acc, csi, pod, far, fss, spectrum, ssim, psnr, crps, pinball, coverage, spread, rank, "
        "brier or rpss.",
        (),
        example="crps,coverage",
    ),
    "quantiles": define_list("The levels for pinball. The outermost two bound the interval.", "0.05, 0.5 and 0.95"),
    "members": Option(int, "The number of members for crps, spread, rank, brier and rpss.", default_text="32"),
    "thresholds": Option(
        list[str],
        "Event thresholds for csi, pod, far, fss and brier, for all targets or for each named one.",
        {},
        example="0,30 or t2m=0,30",
    ),
    "windows": Option(str, "The window sizes for fss, in cells.", (), "those of 3, 9 and 27 that fit", "3,9"),
    "equal_weights": Option(bool, "Weight the cells of a latitude-longitude grid equally, and not by area.", False),
    "seed": Option(int, "The random seed of the ensemble members.", 0),
    "data_range": Option(
        str,
        "The range for ssim and psnr: a low and a high, or a width above the lowest training value.",
        default_text="that of the training data",
        example="0,255",
    ),
    "frame_sums": Option(bool, "Add MSE and MAE summed over a frame, as in the Moving MNIST tables.", False),
}

SEASON_OPTIONS: OptionGroup = {"by": Option(str, "Set to season to also score each season separately.", ())}

READ_OPTIONS: OptionGroup = {
    "variables": define_list("The variables to read.", "all"),
    "select": Option(list[str], "The levels, members or stations to keep, by dimension.", {}, example="level=850"),
    "box": Option(str, "The area to keep: west, south, east and north.", example="-10,35,30,60"),
    "period": Option(str, "The first and last time to keep.", example="2020-01/2022-06"),
    "resample": Option(str, "A longer step, such as 6h, 1D or 1MS. Amounts are summed and states averaged."),
    "amounts": define_list("Variables to sum when resampling, regardless of their attributes."),
    "states": define_list("Variables to average when resampling, regardless of their attributes."),
    "deaccumulate": define_list("Running totals to convert to amounts per step."),
    "stations": Option(str, "A table of the stations and their coordinates."),
    "dayfirst": Option(bool, "Whether 01/02/2024 is 1 February, and not 2 January."),
    "axes": Option(str, "The axis names of an unlabeled array.", example="sample,time,channel,y,x"),
    "start": Option(str, "The time of the first step, for data without dates."),
    "step": Option(str, "The time step, such as 5min, 1D or 1MS, for data without dates."),
}

_CANCELABLE_NAMES = ("select", "box", "resample", "amounts", "states", "deaccumulate", "dayfirst", "axes")

MODEL_INPUT_OPTIONS: OptionGroup = {
    "baseline": Option(str, "The runs of the external forecast that the model was fitted to correct."),
    **{name: replace(option, accepts_none=name in _CANCELABLE_NAMES) for name, option in READ_OPTIONS.items()},
}
"""The options that read the data for a fitted model. None cancels an option that was given to `fit`."""

FORMAT_OPTIONS: OptionGroup = {
    "date_pattern": Option(None, "The date format in file names, such as %d-%m-%Y."),
    "variable_name": Option(None, "The name of unnamed arrays or images, which then form one series."),
    "overlap": Option(None, "Which copy of a step to keep where grid files or GRIB runs overlap: first or last."),
    "restarts": Option(None, "For each running total, the hours at which it restarts.", {}, "detected"),
    "decimal": Option(None, "The decimal mark, if a table is ambiguous."),
    "encoding": Option(None, "The encoding of a text table, such as cp1252."),
    "time_column": Option(None, "The column that holds the times."),
    "station_column": Option(None, "The column that names each row's station."),
    "columns_are": Option(
        None, "What the value columns of a table without a station column are: stations or variables."
    ),
    "ignore_columns": Option(None, "Columns to ignore.", ()),
    "missing": Option(None, "Additional markers of a missing value in a table, such as -999 or M.", ()),
    "sheet": Option(None, "The sheet of a workbook to read."),
}
"""The options of `read` that few files need. Other functions accept them through their `**` parameter."""
