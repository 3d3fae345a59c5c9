"""Data and options of short fits for comparing devices."""

from support.fields import make_temperature
from support.training_hooks import get_networks

DATA = make_temperature(100, (8, 8))
BASE_OPTIONS = {
    "history": 2,
    "horizon": 2,
    "max_steps": 14,
    "validate_every": 5,
    "calibration": False,
    "baseline": None,
}
CPU_OPTIONS = BASE_OPTIONS | {"device": "cpu", "precision": "float32"}
NETWORKS = {
    "mslkstnet": {"blocks": 1},
    "predrnn++": {"layers": 2, "width": 4, "sampling": "scheduled", "history_loss": True},
}


def get_validation_curve(model):
    return get_networks(model)[0].training_result.curve
