"""The original SimVP (Gao et al., 2022), whose translator is a U-shaped stack of Inception blocks."""

from functools import partial
from typing import Annotated, Any

from pydantic import Field, field_validator

from fieldcast.core.config import TupleOf
from fieldcast.nn.architecture import Architecture, ProblemSize
from fieldcast.nn.layers.convolution import InceptionUNet
from fieldcast.nn.network import Shapes
from fieldcast.nn.networks.convolutional.simvp import SimVP, SimVPSettings, choose_simvp_sizes, get_moving_mnist_preset


class InceptionSimVPSettings(SimVPSettings):
    """SimVP sizes, plus those of an Inception block."""

    blocks: int = Field(8, ge=1, le=64, description="Inception blocks in each half of the translator.")
    kernel_sizes: TupleOf[Annotated[int, Field(ge=1, le=31)]] = Field(
        (3, 5, 7, 11), min_length=1, description="Kernel size of each of a block's branches."
    )
    groups: int = Field(8, ge=1, le=64, description="Channel groups of each branch's grouped convolution.")

    @field_validator("kernel_sizes")
    @classmethod
    def _validate_odd_sizes(cls, sizes: tuple[int, ...]) -> tuple[int, ...]:
        if any(size % 2 == 0 for size in sizes):
            raise ValueError("each size should be odd")
        return sizes


class InceptionSimVP(SimVP):
    """SimVP with an Inception translator."""

    def __init__(self, shapes: Shapes, settings: InceptionSimVPSettings) -> None:
        sizes = settings.model_dump(include={"width", "blocks", "kernel_sizes", "groups"})
        super().__init__(shapes, settings, partial(InceptionUNet, **sizes))


def _get_auto_preset(problem_size: ProblemSize) -> dict[str, Any]:
    """Return half the depth, since the blocks come in pairs, and no grouping, which saves little at this width."""
    sizes = choose_simvp_sizes(problem_size)
    return sizes | {"blocks": (sizes["blocks"] + 1) // 2, "kernel_sizes": (3, 5), "groups": 1}


ARCHITECTURE = Architecture(
    InceptionSimVP, InceptionSimVPSettings, {"auto": _get_auto_preset, "paper": get_moving_mnist_preset}
)
