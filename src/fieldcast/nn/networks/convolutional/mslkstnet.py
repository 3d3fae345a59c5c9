"""MSLKSTNet, the multi-scale large-kernel spatiotemporal network: SimVP with MSSTA in its translator.

Where the paper is ambiguous, it is interpreted as follows:

- "LTEA" in equation 1 is ATEA, and the Kronecker product is a broadcast over space.
- The two Conv1d layers run along the channels, with a kernel size of 3.
- The block around MSSTA is that of VAN, with a feed-forward ratio of 4.
- If the history and horizon differ, the translator changes the number of frames, and every lead takes its skip
  connection from the last input frame.
"""

from typing import Any

from pydantic import Field

from fieldcast.nn.architecture import PUBLISHED_OPTIONS, Architecture, ProblemSize
from fieldcast.nn.layers.attention import LargeKernelAttention, TemporalEvolutionAttention
from fieldcast.nn.network import Shapes
from fieldcast.nn.networks.convolutional.simvp import ATTENTION_PRESETS, AttentionSimVP, AttentionSimVPSettings


class MSLKSTNetSettings(AttentionSimVPSettings):
    """Settings of `MSLKSTNet`. The defaults are the paper's temperature configuration."""

    variant: int = Field(
        5,
        ge=1,
        le=5,
        description="Method in the paper's ablation (Table 4). 1: VAN's attention. 2: adds multi-scale kernels. "
        "3: widens the dilated kernel. 4: adds gradual temporal attention. 5: adds abrupt temporal attention.",
    )


class MSLKSTNet(AttentionSimVP):
    """SimVP with MSSTA. The paper does not specify the enclosing block, so VAN's, its ablation baseline, is used."""

    def __init__(self, shapes: Shapes, settings: MSLKSTNetSettings) -> None:
        super().__init__(shapes, settings, lambda width: build_mssta(width, settings.variant), shortcut=False)


def build_mssta(width: int, variant: int = 5) -> LargeKernelAttention:
    """Build the multi-scale spatiotemporal attention of equation 1, or an ablation `variant` from Table 4."""
    local = (3, 5, 7, 9) if variant >= 2 else (5,)
    wide, dilation = (11, 2) if variant >= 3 else (7, 3)
    temporal = TemporalEvolutionAttention(abrupt=variant == 5) if variant >= 4 else None
    return LargeKernelAttention(width, local=local, wide=wide, dilation=dilation, temporal=temporal)


def _get_paper_preset(problem_size: ProblemSize) -> dict[str, Any]:
    return {**PUBLISHED_OPTIONS, "batch_size": 16, "learning_rate": 1e-3, "schedule": "cosine", "epochs": 30}


def _get_paper_mnist_preset(problem_size: ProblemSize) -> dict[str, Any]:
    return {**ATTENTION_PRESETS["paper"](problem_size), "epochs": 2000}


ARCHITECTURE = Architecture(
    MSLKSTNet,
    MSLKSTNetSettings,
    ATTENTION_PRESETS | {"paper": _get_paper_preset, "paper-mnist": _get_paper_mnist_preset},
)
