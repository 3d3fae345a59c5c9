"""Transforms fitted by themselves, and the order in which a pipeline applies and inverts them."""

from dataclasses import dataclass

import numpy as np
import pytest
from support.fields import fit_quickly, make_grid, make_record, make_temperature

from fieldcast.core.capabilities import count_forward_passes, get_spread, with_sampling_options
from fieldcast.core.context import FitContext
from fieldcast.core.forecaster import Forecaster
from fieldcast.core.prediction import PredictionRequest, RawPrediction
from fieldcast.core.task import ForecastTask
from fieldcast.core.transform import Transform
from fieldcast.forecasters.composite import has_fixed_weights, remove_networks
from fieldcast.forecasters.pipeline import Pipeline, get_networks
from fieldcast.forecasters.transforms import OriginalScale, StandardScaler

TASK = ForecastTask(history=1, horizon=1)


@dataclass(eq=False)
class Add(Transform):
    """Adds `offset` to the inputs, and subtracts it from the forecast."""

    offset: float

    def fit(self, record, task, context):
        pass

    def transform(self, record):
        return record.map(lambda _, values: values + self.offset)

    def inverse_transform(self, forecast, record, origins):
        return forecast - self.offset

    def describe(self):
        return ""


@dataclass(eq=False)
class SquareLastStep(Forecaster):
    """Forecasts the square of the last step, with every quantile offset equal to 1."""

    context_length = 1

    def fit(self, record, task, context):
        pass

    def predict(self, record, origins):
        return record.read_history(origins, 1) ** 2

    def predict_distribution(self, record, origins, request):
        forecast = self.predict(record, origins)
        return RawPrediction(forecast, np.ones((len(request.levels), *forecast.shape)))

    def describe(self):
        return ""


def make_series(*values):
    return make_record(make_grid(np.reshape(values, (-1, 1, 1)) * np.ones((2, 2))))


def test_scaler_fits_on_training_steps_only():
    scaler = StandardScaler()
    scaler.fit(make_series(1, 5, 1, 5, 900, 900), ForecastTask(1, 1, validation_start=4), FitContext())
    assert (scaler.mean.item(), scaler.scale.item()) == pytest.approx((3, 2))


def test_pipeline_inverts_transforms_in_reverse_order():
    record, pipeline = make_series(1, 5, 1, 5), Pipeline((StandardScaler(), Add(2)), SquareLastStep())
    pipeline.fit(record, TASK, FitContext())
    prediction = pipeline.predict_distribution(record, np.array([4]), PredictionRequest((0.9,)))
    expected = (((5 - 3) / 2 + 2) ** 2 - 2) * 2 + 3
    np.testing.assert_allclose(pipeline.predict(record, np.array([4])), expected)
    np.testing.assert_allclose(prediction.forecast, expected)
    np.testing.assert_allclose(prediction.offsets, 2)


def test_original_scale_undoes_outer_transforms():
    record = make_series(1, 5, 1, 5)
    pipeline = Pipeline((StandardScaler(),), Pipeline((OriginalScale(),), SquareLastStep()))
    pipeline.fit(record, TASK, FitContext())
    np.testing.assert_allclose(pipeline.predict(record, np.array([4])), 5**2)


@pytest.mark.parametrize(("is_fixed", "expected_mean"), [(True, 3), (False, 13)])
def test_scaler_refit_keeps_statistics_for_fixed_weights(is_fixed, expected_mean):
    scaler = StandardScaler()
    scaler.fit(make_series(1, 5, 1, 5), TASK, FitContext())
    scaler.refit_transform(make_series(11, 15, 11, 15), TASK, FitContext(), has_fixed_weights=is_fixed)
    assert scaler.mean.item() == pytest.approx(expected_mean)


def test_tree_functions_reach_networks_in_ensemble():
    model = fit_quickly(make_temperature(), "flow-matching", ensemble=2, draws=4, sampling_steps=3, sampler="euler")
    pipeline = model.forecaster
    expected_labels = ["bounded", "deseasoned", "standardised", "hybrid", "linear", "ensemble", *["generative"] * 2]
    assert model.stages()["stage"].tolist() == expected_labels
    assert len(get_networks(pipeline)) == 2
    assert get_spread(pipeline).sample_size == 2 * 4
    assert count_forward_passes(with_sampling_options(pipeline, {"draws": 2})) == 2 * 2 * 3
    assert count_forward_passes(pipeline) == 2 * 4 * 3

    non_neural = remove_networks(pipeline)
    assert (non_neural.transforms, non_neural.forecaster) == (pipeline.transforms, pipeline.baseline)
    assert remove_networks(non_neural) is non_neural
    assert (has_fixed_weights(pipeline), has_fixed_weights(non_neural)) == (True, False)
