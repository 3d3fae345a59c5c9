"""The state of a fitted model, as a model file holds it, and its forecasts from a record."""

import logging
from dataclasses import dataclass, field, fields, replace
from math import ceil
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from fieldcast.core.capabilities import HasCoefficients, count_forward_passes, with_sampling_options
from fieldcast.core.errors import DataError, FileError, OptionError, format_list
from fieldcast.core.forecaster import Forecaster
from fieldcast.core.prediction import PredictionRequest, ProbabilisticForecast, RawPrediction
from fieldcast.core.record import Record
from fieldcast.core.time_axis import remove_clip_offset
from fieldcast.core.version import __version__
from fieldcast.data.schema import Schema
from fieldcast.evaluation.leakage import TrainingCoverage
from fieldcast.forecasters.calibration.calibration import Calibration
from fieldcast.forecasters.pipeline import Pipeline, PipelineSelector, get_networks, iter_stages
from fieldcast.forecasters.registry import get_model_spec
from fieldcast.forecasters.rollout import roll_out
from fieldcast.inference.coefficients import label_coefficients
from fieldcast.inference.distribution import (
    describe_member_limitation,
    make_missing_calibration_error,
    predict_calibrated,
    predict_uncalibrated,
)
from fieldcast.inference.request import PredictOptions, check_external_coverage, find_next_origin, warn_if_stale
from fieldcast.io.overwrite import MODEL_ATTRIBUTE
from fieldcast.io.paths import InputPaths
from fieldcast.runtime.atomic_write import PathLike
from fieldcast.runtime.memory import limit_blas_threads
from fieldcast.serialization import model_file

if TYPE_CHECKING:
    from fieldcast.inference.kriging import LocationSource

_SUFFICIENT_FORWARD_PASSES = 160


@dataclass(frozen=True, eq=False, repr=False)
class FittedModel:
    """A fitted pipeline, with the schema of its data and its calibration."""

    name: str
    options: dict[str, Any]
    read_options: dict[str, Any]  # the options of `read` that apply to all data for this model
    schema: Schema
    training_coverage: TrainingCoverage
    forecaster: Pipeline
    persistence_model: Forecaster  # the reference that `evaluate` scores
    target_range: np.ndarray  # (target channel, 2): the minimum and maximum of the training data
    calibration: Calibration | None
    input_paths: InputPaths = field(default=(), metadata={"saved": False})
    _logged_warnings: set[str] = field(default_factory=set, metadata={"saved": False})

    @property
    def history(self) -> int:
        """The number of input time steps."""
        return self.options["history"]

    @property
    def horizon(self) -> int:
        """The number of time steps that the model was fitted to forecast."""
        return self.options["horizon"]

    @property
    def n_parameters(self) -> int:
        """The total number of parameters in all stages."""
        return sum(stage.n_parameters for stage in iter_stages(self.forecaster))

    @property
    def notes(self) -> tuple[str, ...]:
        """Notes on the fit, such as that the network did not improve on its baseline."""
        spec, roles = get_model_spec(self.name), self.schema.roles
        ignored = [
            name
            for role in ("covariates", "known", "static")
            if role not in spec.inputs
            for name in getattr(roles, role)
        ]
        notes = [f"{self.name} makes no use of {format_list(ignored)}."] if ignored else []
        return tuple(dict.fromkeys((*notes, *self.forecaster.notes)))

    @property
    def plan(self) -> dict[str, Any]:
        """Options that repeat this fit on the same data and machine, with any time budget resolved to steps."""
        return self.options | self.forecaster.resolved_options

    def stages(self) -> pd.DataFrame:
        """List the stages of the model, from the outermost to the innermost.

        Returns
        -------
        pandas.DataFrame
            The `stage`, number of `parameters` and `description` of each.

        Examples
        --------
        >>> model = fc.fit("era5.nc", "linear", target="t2m", period="2020/2022")
        >>> table = model.stages()
        """
        rows = [(stage.stage_label, stage.n_parameters, stage.describe()) for stage in iter_stages(self.forecaster)]
        return pd.DataFrame(rows, columns=["stage", "parameters", "description"])

    def summary(self, *, at: "LocationSource | None" = None) -> pd.DataFrame:
        """Return the coefficients of a STARIMA model or hybrid, the candidates of `auto`, or else the `stages`.

        Parameters
        ----------
        at
            Locations to krige the location-specific coefficients to, as for `predict`.

        Returns
        -------
        pandas.DataFrame
            One row per coefficient, with its standard error; per candidate; or per stage.

        Raises
        ------
        OptionError
            If `at` is given and the model has no location-specific coefficients.

        Examples
        --------
        >>> model = fc.fit("wind.csv", "gstar", stations="stations.csv", order=(1, 0, 0))
        >>> coefficients = model.summary()
        """
        if at is not None:
            from fieldcast.inference.kriging import krige_coefficients

            return krige_coefficients(self._get_coefficients(), self.schema, at)
        for table in (self.get_candidate_table(), self.get_coefficient_table()):
            if table is not None:
                return table
        return self.stages()

    def get_candidate_table(self) -> pd.DataFrame | None:
        """Return the models that were compared, or None unless this model selects among several.

        :meta private:
        """
        forecaster = self.forecaster.forecaster
        return forecaster.get_candidate_table() if isinstance(forecaster, PipelineSelector) else None

    def get_coefficient_table(self) -> pd.DataFrame | None:
        """Return the coefficients with their locations' labels, or None if the model reports none.

        :meta private:
        """
        coefficients = self._get_coefficients()
        return None if coefficients is None else label_coefficients(coefficients, self.schema)

    def _get_coefficients(self) -> pd.DataFrame | None:
        forecaster = self.forecaster.baseline or self.forecaster.forecaster
        return forecaster.get_coefficients() if isinstance(forecaster, HasCoefficients) else None

    def with_sampling_options(self, options: dict[str, Any], request: PredictOptions) -> Self:
        """Return a copy with the sampling `options` applied.

        A coarser sampler has less spread than the calibrated one, so it is rejected for quantiles and members.
        """
        if not options:
            return self
        if not get_model_spec(self.name).is_generative:
            raise OptionError(
                f"{self.name} is not a generative model, so it takes no {format_list(options)}.\nRemove those options."
            )
        forecaster = with_sampling_options(self.forecaster, options)
        pass_count = count_forward_passes(forecaster)
        min_passes = min(count_forward_passes(self.forecaster), _SUFFICIENT_FORWARD_PASSES)
        if self.calibration is not None and (request.quantiles or request.members) and pass_count < min_passes:
            raise OptionError(
                f"These options give {pass_count} passes for each forecast, and with under {min_passes} the calibrated "
                "quantiles and members would be too narrow.\nRaise sampling_steps or draws, or fit with these options."
            )
        return replace(self, forecaster=forecaster)

    @limit_blas_threads()
    def predict_record(
        self, record: Record, request: PredictOptions, samples: xr.Variable | None, at: "LocationSource | None" = None
    ) -> xr.Dataset:
        """Forecast the steps after each clip of `record`, and return the labeled Dataset."""
        horizon, prediction_request = request.horizon, request.prediction_request
        request.check_feasible(self.schema, record)
        record = replace(record, geometry=self.schema.geometry)
        clips = list(record.iter_clips())
        origins = np.array(
            [find_next_origin(clip, self.forecaster.min_history, self.history, horizon) for clip in clips]
        )
        if np.ptp(remove_clip_offset(origins)):
            raise DataError("The clips' targets end at different steps.\nGroup the clips by their last step.")
        for clip, origin in zip(clips, origins, strict=True):
            check_external_coverage(clip, origin, ceil(horizon / self.horizon) * self.horizon)
            if self.forecaster.min_history:
                warn_if_stale(clip, origin, self.history)
        values = roll_out(self.forecaster, record, origins, self.horizon, horizon)
        schema, prediction = self.schema, RawPrediction(values)
        if prediction_request.levels or prediction_request.members:
            prediction = replace(
                self._predict_uncertainty(record, origins, prediction_request, values), forecast=values
            )
        if at is None:
            distribution = self._apply_constraints(prediction, record, origins)
        else:
            from fieldcast.inference.kriging import krige_forecast

            schema, prediction = krige_forecast(schema, record, prediction, prediction_request, at)
            distribution = prediction.to_absolute(
                self.forecaster.constraints.clip_to_bounds, self.forecaster.constraints.clip_to_bounds
            )
            self.forecaster.constraints.clip_to_bounds(distribution.forecast)
        forecast = schema.to_forecast_dataset(distribution.forecast, origins[0], record.time_axis, samples is not None)
        forecast = schema.with_stack(forecast, "quantile", np.array(prediction_request.levels), distribution.quantiles)
        forecast = schema.with_stack(forecast, "member", np.arange(prediction_request.members), distribution.members)
        forecast.attrs |= self.attrs
        return forecast if samples is None else forecast.assign_coords(sample=samples)

    def predict_distribution(
        self, record: Record, origins: np.ndarray, prediction_request: PredictionRequest
    ) -> ProbabilisticForecast:
        """Forecast from many `origins` of a record on the model's grid, at the fitted horizon."""
        if not (prediction_request.levels or prediction_request.members):
            return RawPrediction(self.forecaster.predict(record, origins)).to_absolute(np.asarray, np.asarray)
        return self._apply_constraints(self._predict_uncertainty(record, origins, prediction_request), record, origins)

    def _predict_uncertainty(
        self,
        record: Record,
        origins: np.ndarray,
        prediction_request: PredictionRequest,
        rollout: np.ndarray | None = None,
    ) -> RawPrediction:
        if self.calibration is not None:
            return predict_calibrated(self.forecaster, self.calibration, record, origins, prediction_request, rollout)
        if self.options.get("calibration", True):
            raise make_missing_calibration_error(get_model_spec(self.name).is_network, self.options.get("validation"))
        prediction = predict_uncalibrated(self.forecaster, record, origins, prediction_request)
        if prediction_request.members and (warning := describe_member_limitation(self.forecaster)):
            self._warn_once(warning)
        return prediction

    def _warn_once(self, message: str) -> None:
        """Log `message` unless this model already has, since a backtest predicts many times."""
        if message not in self._logged_warnings:
            self._logged_warnings.add(message)
            logging.getLogger("fieldcast").warning("%s", message)

    def _apply_constraints(
        self, prediction: RawPrediction, record: Record, origins: np.ndarray
    ) -> ProbabilisticForecast:
        constraint = self.forecaster.constraints
        return prediction.to_absolute(
            constraint.clip_to_bounds, lambda members: constraint.inverse_transform(members, record, origins)
        )

    @property
    def period(self) -> str:
        """The first and last time of the training data, as text."""
        return " to ".join(
            map(self.schema.time_axis.format_index, (self.training_coverage.first, self.training_coverage.last))
        )

    @property
    def attrs(self) -> dict[str, str]:
        """The global attributes of its forecasts."""
        return {"source": f"fieldcast {__version__}", MODEL_ATTRIBUTE: self.name, "training_period": self.period}

    def get_fields(self) -> dict[str, Any]:
        """Return the dataclass fields by name, without copying them."""
        return {model_field.name: getattr(self, model_field.name) for model_field in fields(self)}


def load_model(path: PathLike, device: str = "auto", network: Any = None) -> FittedModel:
    """Read the model file at `path`, for prediction on `device`. A custom network needs its code as `network`."""
    if not isinstance(model := model_file.read(path), FittedModel):
        raise FileError(
            f"{path} holds the state of a training run, not a model.\nFinish the fit, and open the file that it writes."
        )
    if (network is not None) != get_model_spec(model.name).is_custom_network:
        raise OptionError(
            f"{path} holds {model.name}, so it takes no `network`.\nRemove `network`."
            if network is not None
            else f"{path} holds the weights of your own network, but not its code.\n"
            "Open it in Python with `fc.load(path, network=...)`, passing the same network as to `fit`."
        )
    for stage in get_networks(model.forecaster):
        stage.to_device(device)
        stage.source = network
    return model


def get_sample_labels(dataset: xr.Dataset) -> xr.Variable | None:
    return dataset["sample"].variable if "sample" in dataset.dims else None
