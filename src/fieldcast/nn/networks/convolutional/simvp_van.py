"""SimVP with the large-kernel attention of VAN (Guo et al., 2023), which MSLKSTNet's paper calls En-Van-De."""

from functools import partial

from fieldcast.nn.architecture import Architecture
from fieldcast.nn.layers.attention import LargeKernelAttention
from fieldcast.nn.networks.convolutional.simvp import ATTENTION_PRESETS, AttentionSimVP, AttentionSimVPSettings

ARCHITECTURE = Architecture(
    partial(AttentionSimVP, attention=LargeKernelAttention), AttentionSimVPSettings, ATTENTION_PRESETS
)
