import torch
from support.fields import fit_quickly, make_temperature

import fieldcast as fc


def test_gradients_ignore_tf32_setting_and_restore_cudnn():
    model = fit_quickly(data := make_temperature(), "mlp")
    location, convolutions = (data["lat"][0].item(), data["lon"][0].item()), torch.backends.cudnn.conv
    expected = fc.explain(model, data, at=location).attribution
    previous_precision, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
    try:
        assert fc.explain(model, data, at=location).attribution.equals(expected)
    finally:
        convolutions.fp32_precision = previous_precision
    assert torch.backends.cudnn.enabled
