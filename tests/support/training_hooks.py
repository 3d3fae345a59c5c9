"""Helpers that observe and interrupt a training run."""

from contextlib import contextmanager

import numpy as np
from torch.optim.optimizer import register_optimizer_step_post_hook

from fieldcast.forecasters import pipeline


@contextmanager
def call_at_step(step, action=None):
    """Call `action(optimizer)` after `step` optimizer steps. Yield a list that grows by one item per step."""
    completed_steps = []

    def count_step(optimizer, *_):
        completed_steps.append(None)
        if len(completed_steps) == step:
            action(optimizer)

    with register_optimizer_step_post_hook(count_step):
        yield completed_steps


def get_networks(model):
    return pipeline.get_networks(model.forecaster)


def assert_same_training(model, reference):
    actual, expected = (
        [
            (forecaster.weights, vars(forecaster.training_result), forecaster.resolved_options)
            for forecaster in get_networks(fitted)
        ]
        for fitted in (model, reference)
    )
    assert actual
    np.testing.assert_equal(actual, expected)
