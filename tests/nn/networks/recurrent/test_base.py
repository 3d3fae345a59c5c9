"""The frames that `RecurrentNetwork` feeds to its subclasses, and the losses that it adds."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support.fields import fit_quickly, make_grid, make_temperature
from support.networks import make_batch, make_shapes
from torch.nn import functional

import fieldcast as fc
from fieldcast.nn.networks.recurrent.base import RecurrentNetwork, RecurrentSettings


class SpyNetwork(RecurrentNetwork):
    """Records each input frame at full resolution."""

    def __init__(self, shapes, **settings):
        channels = (shapes.inputs + shapes.known + shapes.static) * 4
        super().__init__(shapes, RecurrentSettings(patch=2, **settings), channels)

    def initial_state(self, frame):
        self.input_frames = []

    def step(self, frame, state, losses):
        self.input_frames.append(functional.pixel_shuffle(frame, 2))
        return frame

    def decode(self, state, losses):
        return state


@pytest.mark.parametrize("corrects", [False, True])
def test_input_frames_contain_history_forecast_and_next_known_inputs(corrects):
    shapes = make_shapes(inputs=3, known=2, static=1, corrects=corrects)
    spy, batch = SpyNetwork(shapes), make_batch(shapes)
    value = spy(batch).value
    input_frames = torch.stack(spy.input_frames, 1)
    future = batch.history[:, [-1, -1]].clone()
    future[:, :, 2 if corrects else 0] = value[:, :2, 0]
    if corrects:
        future[:, :, 0] = batch.known[:, :2, -1]
    torch.testing.assert_close(input_frames[:, :, :3], torch.cat([batch.history, future], 1))
    torch.testing.assert_close(input_frames[:, :, 3:5], torch.cat([0 * batch.known, batch.known], 1))
    torch.testing.assert_close(input_frames[:, :, 5], batch.static.expand(-1, 6, -1, -1))


@pytest.mark.parametrize(
    ("sampling", "progress", "past", "future"),
    [
        (None, 0, 1, 0),
        ("scheduled", 0, 1, 1),
        ("scheduled", 0.3, 1, 0.25),
        ("scheduled", 0.4, 1, 0),
        ("reverse", 0, 0.5, 0.5),
        ("reverse", 0.1, 0.857, 0.375),
        ("reverse", 0.5, 1, 0),
    ],
)
def test_teacher_forcing_rate_follows_sampling_schedule(sampling, progress, past, future):
    shapes = make_shapes(grid=(2, 2))
    spy, batch = SpyNetwork(shapes, sampling=sampling), make_batch(shapes, 2000, teacher=True, progress=progress)
    spy(batch)
    true_frames = torch.cat([batch.history, batch.teacher[:, :2]], 1)
    is_truth = (torch.stack(spy.input_frames, 1) == true_frames).flatten(2).all(2).float()
    assert is_truth[:, 0].all()
    assert (is_truth[:, 1:4].mean(), is_truth[:, 4:].mean()) == pytest.approx((past, future), abs=0.03)
    spy(replace(batch, teacher=None))
    torch.testing.assert_close(torch.stack(spy.input_frames[:4], 1), batch.history)


def test_missing_teacher_values_are_replaced_by_forecast():
    shapes = make_shapes()
    spy = SpyNetwork(shapes, sampling="scheduled", difference_loss=1)
    batch = make_batch(shapes, teacher=True, progress=0)
    batch.teacher[:, 0, :, 2] = torch.nan
    prediction = spy(batch)
    torch.testing.assert_close(
        spy.input_frames[4], torch.where(batch.teacher[:, 0].isnan(), prediction.value[:, 0], batch.teacher[:, 0])
    )
    prediction.losses["difference"].backward()
    assert spy.head.weight.grad.isfinite().all()


def test_history_loss_excludes_gaps_padding_and_leaked_values():
    shapes = make_shapes()
    spy, batch = SpyNetwork(shapes, history_loss=True), make_batch(shapes, teacher=True)
    spy.head.weight.data, spy.head.bias.data = torch.zeros(4, 4, 1, 1), torch.zeros(4)
    observed = torch.ones_like(batch.history, dtype=torch.bool)
    observed[:, 1], observed[..., 5:] = False, False
    loss = spy(replace(batch, observed=observed)).losses["history"]
    torch.testing.assert_close(loss, batch.history[:, 3, ..., :5].square().mean())


def test_sampling_decays_before_constant_rate_training_stops():
    data = make_grid(np.random.default_rng(0).normal(size=(200, 2, 2)))
    plan = fc.fit(data, "rnn", sampling="scheduled", history=2, horizon=2, batch_size=2, width=2).plan
    assert plan["max_steps"] > 0.4 * plan["schedule_steps"]


def test_settings_are_validated_after_merging_with_preset():
    assert fit_quickly(make_temperature(40), "swinlstm", depths="4", max_steps=1).plan["depths"] == (4,)


def test_history_and_difference_losses_match_persistence_errors():
    shapes = make_shapes()
    spy, batch = SpyNetwork(shapes, history_loss=True, difference_loss=0.5), make_batch(shapes, teacher=True)
    spy.head.weight.data, spy.head.bias.data = torch.eye(4)[:, :, None, None], torch.zeros(4)  # persistence
    losses = spy(batch).losses
    torch.testing.assert_close(losses["history"], batch.history.diff(dim=1).square().mean())
    torch.testing.assert_close(losses["difference"], 0.5 * batch.teacher.diff(dim=1).square().mean())
