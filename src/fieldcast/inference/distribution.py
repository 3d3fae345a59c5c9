"""Quantiles and ensemble members from a forecaster, with or without calibration."""

from dataclasses import replace

import numpy as np

from fieldcast.core.capabilities import Spread, get_spread
from fieldcast.core.errors import DataError, OptionError
from fieldcast.core.forecaster import Forecaster
from fieldcast.core.prediction import PredictionRequest, RawPrediction, compute_required_draws
from fieldcast.core.record import Record
from fieldcast.forecasters.calibration.calibration import Calibration
from fieldcast.forecasters.calibration.scale_features import SPREAD_LEVELS


def predict_calibrated(
    forecaster: Forecaster,
    calibration: Calibration,
    record: Record,
    origins: np.ndarray,
    request: PredictionRequest,
    rollout: np.ndarray | None,
) -> RawPrediction:
    """Return calibrated quantiles and members. `rollout` is the forecast at `request.horizon`, if that is set."""
    calibration.validate_request(request, record.roles.targets)
    prediction = forecaster.predict_distribution(record, origins, replace(request, levels=SPREAD_LEVELS, horizon=0))
    return calibration.apply(record, origins, prediction, prediction.forecast if rollout is None else rollout, request)


def predict_uncalibrated(
    forecaster: Forecaster, record: Record, origins: np.ndarray, request: PredictionRequest
) -> RawPrediction:
    """Return the forecaster's native quantiles and members, for a model fitted with `calibration=False`."""
    spread = get_spread(forecaster) or Spread()
    _check_levels(request.levels, spread.sample_size)
    prediction = forecaster.predict_distribution(record, origins, replace(request, is_final=True))
    lead_count = request.horizon or prediction.forecast.shape[1]
    for kind, count, values in (
        ("quantiles", len(request.levels), prediction.offsets),
        ("members", request.members, prediction.draws),
    ):
        if count and (values is None or len(values) < count or values.shape[2] < lead_count):
            available = f"no {kind}" if values is None else f"only {len(values)} {kind} for {values.shape[2]} leads"
            raise OptionError(
                f"This model was fitted with calibration=False, and provides {available} without calibration.\n"
                "Fit it with calibration=True."
            )
    offsets, draws = (
        None if array is None else array[:, :, :lead_count] for array in (prediction.offsets, prediction.draws)
    )
    return RawPrediction(prediction.forecast, offsets, draws)


def describe_member_limitation(forecaster: Forecaster) -> str | None:
    """Return the warning for uncalibrated members that show only parameter uncertainty, or None for other members."""
    spread = get_spread(forecaster)
    if spread is None or not spread.is_epistemic_only:
        return None
    return (
        "With calibration=False, these members show the networks' disagreement, not the forecast error, which "
        "is far larger. Fit with calibration=True for members that cover the observations."
    )


def _check_levels(levels: tuple[float, ...], sample_size: int | None) -> None:
    if not levels or sample_size is None:
        return
    extreme_level, required_count = compute_required_draws(levels)
    if sample_size < required_count:
        raise OptionError(
            f"With calibration=False, quantiles are estimated from this model's {sample_size} draws or error "
            f"fields, but the quantile {extreme_level:g} requires {required_count}.\n"
            "Fit it with calibration=True, use `quantiles` nearer to 0.5, or increase a generative model's `draws`."
        )


def make_missing_calibration_error(is_network: bool, validation: object) -> DataError | OptionError:
    """Return the exception for requesting quantiles or members from a model without calibration data."""
    if is_network and validation == 0:
        return OptionError(
            "With validation=0 the network trains on every step, which leaves no errors to calibrate quantiles or "
            "members on.\nFit it with `validation` above 0."
        )
    return DataError(
        "There is no calibration data for quantiles or members: the record was too short to fit on a part of it and "
        "forecast the rest, or its grid too large for those forecasts to be held in memory.\n"
        "Fit on a longer record or a smaller area, or with a shorter horizon."
    )
