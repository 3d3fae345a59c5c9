"""SimVPv2 (Tan et al., 2022): SimVP with gated spatiotemporal attention in its translator."""

from functools import partial

from fieldcast.nn.architecture import Architecture
from fieldcast.nn.layers.attention import GatedAttention
from fieldcast.nn.networks.convolutional.simvp import ATTENTION_PRESETS, AttentionSimVP, AttentionSimVPSettings

ARCHITECTURE = Architecture(
    partial(AttentionSimVP, attention=GatedAttention), AttentionSimVPSettings, ATTENTION_PRESETS
)
