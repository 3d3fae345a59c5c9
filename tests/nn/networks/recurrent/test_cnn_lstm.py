"""Compare CNN-LSTM with torch's LSTM."""

import pytest
import torch
from torch import nn

from fieldcast.nn.network import Batch, Shapes
from fieldcast.nn.networks.recurrent.cnn_lstm import CNNLSTM, CNNLSTMSettings


def build_reference_lstm(cells, width):
    """Return an `nn.LSTM` with the weights of `cells`. Both order their gates input, forget, candidate, output."""
    lstm = nn.LSTM(width, width, len(cells))
    for (from_input, from_hidden, bias, second_bias), cell in zip(lstm.all_weights, cells, strict=True):
        from_input.data, from_hidden.data = cell.gates.weight.detach().flatten(1).chunk(2, 1)
        bias.data, second_bias.data = cell.gates.bias.detach(), torch.zeros(4 * width)
    return lstm


@pytest.mark.parametrize("halvings", [0, 1, 2])
def test_cnn_lstm_matches_encoder_torch_lstm_and_decoder(halvings):
    network = CNNLSTM(Shapes(5, 1, 2, 1, (8, 12)), CNNLSTMSettings(halvings=halvings, outer_width=4, width=6))
    batch = Batch(torch.randn(3, 5, 2, 8, 12), torch.zeros(3, 1, 0, 8, 12), torch.zeros(3, 0, 8, 12))
    features = torch.stack([network.encoder(frame).movedim(1, -1) for frame in batch.history.unbind(1)])
    assert features.shape == (5, 3, 8 >> halvings, 12 >> halvings, 6)
    last = build_reference_lstm(network.lstm.cells, 6)(features.flatten(1, 3))[0][-1].view_as(features[0])
    expected = network.head(network.decoder(last.movedim(-1, 1)))
    torch.testing.assert_close(network(batch).value[:, 0], expected, atol=1e-4, rtol=1e-4)
