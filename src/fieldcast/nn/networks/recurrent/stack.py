"""Settings and presets shared by stacks of convolutional recurrent cells."""

from math import prod
from typing import Any

from pydantic import Field

from fieldcast.nn.architecture import PUBLISHED_OPTIONS, ProblemSize
from fieldcast.nn.networks.recurrent.base import KernelSize, RecurrentSettings


class StackSettings(RecurrentSettings):
    """Sizes of a stack of convolutional cells. The defaults are the standard Moving MNIST configuration."""

    patch: int = Field(4, ge=1, le=16, description=RecurrentSettings.model_fields["patch"].description)
    layers: int = Field(4, ge=1, le=16, description="Stacked recurrent cells.")
    width: int = Field(128, ge=1, le=1024, description="Channels of each cell's state.")
    kernel_size: KernelSize = Field(5, description="Kernel size of the gate convolutions.")
    layer_norm: bool = Field(False, description="Normalize the gates of each sample.")


def choose_patch_size(problem_size: ProblemSize) -> int:
    """Return a larger patch size for a larger grid, since every layer processes the full grid at every step."""
    return 2 if prod(problem_size.grid) <= 64**2 else 4


def get_auto_preset(problem_size: ProblemSize) -> dict[str, Any]:
    """Return sizes that train in a minute on two cores, or larger ones given a long record and an accelerator."""
    layers, width = (3, 96) if problem_size.is_large else (2, 32)
    return {
        "patch": choose_patch_size(problem_size),
        "layers": layers,
        "width": width,
        "kernel_size": 3,
        "weight_decay": 0.3,
    }


def get_moving_mnist_options(learning_rate: float) -> dict[str, Any]:
    """Return the training options with which OpenSTL compares these networks, at a per-network `learning_rate`."""
    return {
        **PUBLISHED_OPTIONS,
        "batch_size": 16,
        "learning_rate": learning_rate,
        "schedule": "one-cycle",
        "epochs": 200,
    }


def get_paper_preset(problem_size: ProblemSize) -> dict[str, Any]:
    return get_moving_mnist_options(5e-4) | {"sampling": "scheduled", "history_loss": True}
