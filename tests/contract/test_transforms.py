"""Each transform's arithmetic exists in NumPy, in its ONNX stage and in attribution. The three must agree."""

import numpy as np
import pytest
import torch
from support.fields import generate_red_noise, make_record, make_temperature

from fieldcast.attribution.gradients import compute_integrated_gradients
from fieldcast.attribution.inputs import AttributionInputs, OutputIndex
from fieldcast.attribution.occlusion import Occluder
from fieldcast.core.context import FitContext
from fieldcast.core.task import ForecastTask
from fieldcast.core.transform import Transform
from fieldcast.forecasters.linear.ridge import LinearForecaster
from fieldcast.forecasters.pipeline import Pipeline
from fieldcast.forecasters.transforms import ConstraintTransform, Deseasonalizer, OriginalScale, StandardScaler
from fieldcast.onnx_export.stages import build_stage
from fieldcast.serialization.model_file import KINDS, resolve_class

HISTORY, HORIZON, ORIGIN = 4, 3, 140
EXPORTED_TRANSFORMS = [ConstraintTransform, Deseasonalizer, StandardScaler]


@pytest.fixture(params=EXPORTED_TRANSFORMS)
def fitted(request):
    """A pipeline of the transform and `linear`, and its record: targets of different scales, with missing values."""
    data = make_temperature()
    data["wind"] = data["t2m"].dims, 40 * generate_red_noise(150, seed=1).astype("float32")
    data["t2m"][:, 0, 0] = data["wind"][ORIGIN - 2, 1, 2] = np.nan
    record = make_record(data, target=("t2m", "wind"))
    transforms = [ConstraintTransform({"t2m": {}, "wind": {}})]
    if request.param is not ConstraintTransform:
        transforms.append(request.param())
    pipeline = Pipeline(tuple(transforms), LinearForecaster())
    pipeline.fit(record, ForecastTask(HISTORY, HORIZON), FitContext())
    return pipeline, record


def clip_at_median(pipeline, record):
    """Set a lower bound on the first target that clips half of its forecast."""
    median = np.nanmedian(pipeline.predict(record, np.array([ORIGIN]))[:, :, 0])
    pipeline.constraints.bounds["t2m"] = float(median), np.inf


def test_contract_covers_every_transform():
    """`OriginalScale` occurs only in the ensembles of `auto`, which have neither an ONNX graph nor gradients."""
    saved_classes = map(resolve_class, KINDS)
    assert {cls for cls in saved_classes if issubclass(cls, Transform)} == {*EXPORTED_TRANSFORMS, OriginalScale}


def test_onnx_stage_matches_numpy(fitted):
    pipeline, record = fitted
    clip_at_median(pipeline, record)
    time_indices = ORIGIN + np.arange(-HISTORY, HORIZON)
    values = record.read(time_indices)
    values[HISTORY:] = np.nan
    stage = build_stage(pipeline, record, np.array([ORIGIN]))
    actual = stage(torch.tensor(values), torch.tensor(time_indices, dtype=torch.float64))
    np.testing.assert_allclose(actual.numpy(), pipeline.predict(record, np.array([ORIGIN]))[0], atol=1e-3)


def build_window(pipeline, record):
    means = np.nan_to_num(record.read(record.time_indices)).mean(axis=0)
    return AttributionInputs.from_record(
        pipeline, record, ORIGIN, HORIZON, lambda time_indices: np.stack([means] * len(time_indices)), np.arange(2)
    )


@pytest.mark.parametrize("channel", [0, 1])
def test_gradient_attribution_matches_numpy_differences(fitted, channel):
    """The pipeline is affine, so the effect of a value is the change in the forecast when it alone is replaced."""
    pipeline, record = fitted
    window, output_index = build_window(pipeline, record), OutputIndex(lead=1, channel=channel, location=7)
    actual = compute_integrated_gradients(pipeline, window, output_index, HORIZON, Occluder()).effects
    expected = Occluder()(
        lambda copies, origins: pipeline.predict(copies, origins)[:, 1, channel, 7], window, 7
    ).effects
    assert np.abs(expected).max() > 0.1
    np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_gradient_attribution_sums_to_clipped_change(fitted):
    pipeline, record = fitted
    window = build_window(pipeline, record)
    forecast, reference = window.predict_endpoints(pipeline)[:, 0, 0, 7]
    pipeline.constraints.bounds["t2m"] = float(forecast + reference) / 2, np.inf
    effects = compute_integrated_gradients(pipeline, window, OutputIndex(0, 0, 7), HORIZON, Occluder()).effects
    assert effects.sum() == pytest.approx((forecast - reference) / 2, abs=2e-3)
