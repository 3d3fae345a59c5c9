"""The public model class, and loading it from a file."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta
from typing import TYPE_CHECKING, Any, Self

import xarray as xr

from fieldcast.core.arguments import (
    UNSET,
    Box,
    NameOrNames,
    Period,
    Selection,
    StationTable,
    Unset,
    collect_options,
    suggest_parameters,
)
from fieldcast.core.errors import OptionError, format_list
from fieldcast.core.options import MODEL_INPUT_OPTIONS, SAMPLER_OPTIONS
from fieldcast.core.record import Record
from fieldcast.core.time_axis import match_month_anchor
from fieldcast.forecasters.external import make_missing_forecast_error
from fieldcast.inference.model import FittedModel, get_sample_labels, load_model
from fieldcast.inference.request import PredictOptions
from fieldcast.io.options import ReadOptions
from fieldcast.io.overwrite import validate_no_data_file
from fieldcast.io.paths import attach_input_paths, validate_no_overlap
from fieldcast.io.read import Source, read_dataset
from fieldcast.runtime.atomic_write import PathLike
from fieldcast.serialization import model_file
from fieldcast.training.external import is_external_forecast, open_baseline_forecast
from fieldcast.training.input_paths import collect_input_paths

if TYPE_CHECKING:
    from fieldcast.inference.kriging import LocationSource


@dataclass(frozen=True)
class ModelInput:
    """The data that a model forecasts from, as it was read and as a record on the model's grid and time axis."""

    dataset: xr.Dataset
    record: Record

    @property
    def relabeled_record(self) -> Record:
        """`record` with the day-of-month convention of `dataset`, for results that are labeled with times."""
        return replace(self.record, time_axis=match_month_anchor(self.record.time_axis, self.dataset["time"].values))


@dataclass(frozen=True, eq=False, repr=False)
class Model(FittedModel):
    """A fitted model, as returned by `fit` and `load`."""

    @classmethod
    def from_fitted(cls, model: FittedModel) -> Self:
        """Return `model` with the public methods. The two share their fitted state."""
        return cls(**model.get_fields())

    @suggest_parameters
    def predict(
        self,
        data: Source,
        *,
        horizon: int | None = None,
        quantiles: Sequence[float] | float | None = None,
        members: int | None = None,
        seed: int = 0,
        at: "LocationSource | None" = None,
        sampler: str | None = None,
        sampling_steps: int | None = None,
        draws: int | None = None,
        baseline: Source | None = None,
        variables: NameOrNames | None = None,
        select: Selection | Unset | None = UNSET,
        box: Box | Unset | None = UNSET,
        period: Period | None = None,
        resample: str | Unset | None = UNSET,
        amounts: NameOrNames | Unset | None = UNSET,
        states: NameOrNames | Unset | None = UNSET,
        deaccumulate: NameOrNames | Unset | None = UNSET,
        stations: StationTable | None = None,
        dayfirst: bool | Unset | None = UNSET,
        axes: NameOrNames | Unset | None = UNSET,
        start: str | date | None = None,
        step: str | timedelta | None = None,
        **format_options: Any,
    ) -> xr.Dataset:
        """Forecast the steps after the last one in `data`, or in each clip, on the model's grid and in its units.

        With covariates or known inputs, the forecast follows the last step that has a target.

        Parameters
        ----------
        data
            The recent observations: anything that `read` accepts.
        horizon
            The number of steps to forecast. Beyond the fitted horizon, the model continues from its own forecast, and
            covariates count as missing. Default: as fitted.
        quantiles
            Levels between 0 and 1. They add `<name>_quantile`.
        members
            The number of ensemble members to add as `<name>_member`.
        seed
            The random seed of the ensemble members.
        at
            Locations to krige the forecast to: a table or its path, (lat, lon) pairs, or a mapping from names to pairs.
        sampler
            For a generative model: ddim, ddpm, midpoint or euler. Default: as fitted.
        sampling_steps
            The number of sampler steps. Default: as fitted.
        draws
            The number of samples to average, which must be even. Default: as fitted.
        baseline
            The runs of the external forecast that the model was fitted to correct.
        variables, select, box, period, resample, amounts, states, deaccumulate, stations, dayfirst, axes, start, step
            As for `read`. The options given to `fit` apply by default, except `period`, `start`, `step` and `stations`.
            None cancels an option that was given to `fit`.
        **format_options
            The other options of `read`, such as `encoding` or `date_pattern`.

        Returns
        -------
        xarray.Dataset
            Each target over `time` and the spatial dimensions, with any quantiles and members.

        Raises
        ------
        OptionError
            If an option is unknown or invalid.
        DataError
            If the data does not match the model's, or lacks the history or inputs that the forecast requires.
        FileError
            If a file cannot be read.

        Examples
        --------
        >>> model = fc.fit("era5.nc", "linear", target="t2m", period="2020/2022")
        >>> forecast = model.predict("era5.nc", quantiles=[0.05, 0.95])
        """
        options = collect_options(locals(), SAMPLER_OPTIONS, MODEL_INPUT_OPTIONS) | format_options
        horizon = self.horizon if horizon is None else horizon
        request = PredictOptions.parse({"horizon": horizon, "quantiles": quantiles, "members": members, "seed": seed})
        model = self.with_sampling_options(
            {name: options.pop(name) for name in SAMPLER_OPTIONS if name in options}, request
        )
        inputs = self.read(data, **options)
        forecast = model.predict_record(inputs.relabeled_record, request, get_sample_labels(inputs.dataset), at)
        return attach_input_paths(forecast, self, collect_input_paths(data, options | {"at": at}))

    def read(self, data: Source, baseline: Source | None = None, **read_options: Any) -> ModelInput:
        """Read `data` with the model's read options, and open the external forecast `baseline`."""
        self.forecaster.check_can_forecast()
        if self.forecaster.external_forecaster is None and baseline is not None:
            raise OptionError(f"This {self.name} was not fitted to correct an external forecast.\nRemove `baseline`.")
        if self.forecaster.external_forecaster is not None and not is_external_forecast(baseline):
            raise make_missing_forecast_error(self.forecaster.external_forecaster.label)
        required_variables = self.schema.roles.variables
        stations = (
            {"columns_are": "stations"}
            if required_variables == ("value",) and "station" in self.schema.grid.dims
            else {}
        )
        dataset = read_dataset(
            data, ReadOptions.parse(stations | self.read_options | {"variables": required_variables} | read_options)
        )
        external_forecast = None
        if baseline is not None:
            external_forecast = open_baseline_forecast(dataset, baseline, self.schema, self.training_coverage.last)
        return ModelInput(dataset, self.schema.to_record(dataset, external_forecast))

    def save(self, path: PathLike) -> None:
        """Write the model to one file. An existing file is replaced only when the new one is complete.

        Parameters
        ----------
        path
            The file to write, conventionally with the extension .fieldcast.

        Raises
        ------
        FileError
            If `path` cannot be written, or overlaps the training data.

        Examples
        --------
        >>> model = fc.fit("era5.nc", "linear", target="t2m", period="2020/2022")
        >>> model.save("t2m.fieldcast")
        """
        validate_no_overlap(path, self)
        validate_no_data_file(path)
        model_file.write(FittedModel(**self.get_fields()), path)

    @property
    def _description(self) -> str:
        return (
            f"{format_list(self.schema.roles.targets)}, {self.horizon} steps of "
            f"{self.schema.time_axis.step_label} from "
            f"{self.history}, fitted on {self.period}"
        )

    def __repr__(self) -> str:
        return f"<fieldcast {self.name}: {self._description}>"

    def _repr_html_(self) -> str:
        from fieldcast.reporting.tables import Table, render_html  # imports rich

        return render_html(
            [f"fieldcast {self.name}: {self._description}", Table.from_frame(self.stages()), *self.notes]
        )


def load(path: PathLike, *, device: str = "auto", network: Any = None) -> Model:
    """Open a file from `Model.save`. No code in the file is run.

    Parameters
    ----------
    path
        The model file.
    device
        Where a network runs: cpu, cuda, cuda:1 or mps. auto prefers a GPU.
    network
        For a model with a custom network, that network as it was passed to `fit`.

    Returns
    -------
    Model
        The fitted model.

    Raises
    ------
    FileError
        If the file is missing, damaged or from a later version.
    OptionError
        If `network` is missing or does not apply, or `device` is unavailable.

    Examples
    --------
    >>> model = fc.fit("era5.nc", "linear", target="t2m", period="2020/2022")
    >>> model.save("t2m.fieldcast")
    >>> loaded = fc.load("t2m.fieldcast", device="cpu")
    """
    return Model.from_fitted(load_model(path, device, network))


def check_fitted(model: object, function_name: str) -> None:
    """Raise OptionError unless `model`, an argument of `function_name`, is a `Model`."""
    if not isinstance(model, Model):
        raise OptionError(
            f"{function_name} takes a fitted model, not a {type(model).__name__}.\nGet one from `fit` or `load`."
        )
