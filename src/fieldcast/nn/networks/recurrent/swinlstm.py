"""SwinLSTM (Tang et al., 2023): one cell as in SwinLSTM-B, or cells at several resolutions as in SwinLSTM-D."""

from itertools import accumulate, pairwise
from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field, model_validator
from torch import Tensor, nn

from fieldcast.core.config import TupleOf
from fieldcast.nn.architecture import Architecture, ProblemSize
from fieldcast.nn.layers.cells import CellState
from fieldcast.nn.layers.patches import build_patch_expanding, build_patch_merging
from fieldcast.nn.layers.special_cells import SwinCell
from fieldcast.nn.layers.transformer import FeedForward, TransformerBlock, WindowGrouping
from fieldcast.nn.network import Shapes
from fieldcast.nn.networks.recurrent.base import AuxiliaryLosses, RecurrentNetwork, RecurrentSettings, make_zero_state
from fieldcast.nn.networks.recurrent.stack import get_auto_preset, get_moving_mnist_options


class SwinLSTMSettings(RecurrentSettings):
    """Settings of `SwinLSTM`. The defaults are SwinLSTM-D on Moving MNIST."""

    patch: int = Field(2, ge=1, le=16, description=RecurrentSettings.model_fields["patch"].description)
    width: int = Field(128, ge=2, le=1024, description="Channels of a token, doubled by each merging.")
    depths: TupleOf[Annotated[int, Field(ge=2, le=32, multiple_of=2)]] = Field(
        (2, 6, 2, 6),
        min_length=1,
        max_length=8,
        description="Blocks in each cell. Patches merge after each of the first half of the cells, and expand after "
        "each of the last half.",
    )
    heads: TupleOf[Annotated[int, Field(ge=1)]] = Field((4, 8, 8, 4), description="Attention heads in each cell.")
    window: int = Field(4, ge=2, le=16, description="The side of the windows, in tokens.")
    mlp_ratio: float = Field(4, gt=0, le=16, description="Ratio of the feed-forward width to the token width.")
    drop_path: float = Field(0.1, ge=0, lt=1, description="Stochastic depth of the middle blocks; 0 at both ends.")
    locality: float = Field(0, ge=0, description="Initial attention bias of each head toward one neighboring token.")

    @property
    def levels(self) -> list[int]:
        """The number of grid halvings at each cell's input, and at the last cell's output."""
        cell_count = len(self.depths)
        return [min(index, cell_count - index) for index in range(cell_count + 1)]

    @model_validator(mode="after")
    def _validate_heads(self) -> Self:
        if len(self.heads) != len(self.depths):
            raise ValueError("heads and depths should have the same length")
        if any((self.width << level) % heads for level, heads in zip(self.levels, self.heads, strict=False)):
            raise ValueError("each cell's heads should divide its width")
        return self


class SwinLSTMState(NamedTuple):
    """The recurrent state of `SwinLSTM`."""

    memories: list[CellState]
    top: Tensor  # the last cell's output, on the patches' grid


class SwinLSTM(RecurrentNetwork[SwinLSTMState]):
    """A stack of Swin Transformer LSTM cells, with patch merging and expansion between them."""

    def __init__(self, shapes: Shapes, settings: SwinLSTMSettings) -> None:
        super().__init__(shapes, settings, settings.width)
        self.levels, self.width = settings.levels, settings.width
        self.stride <<= max(self.levels)
        self.min_side = 2 * self.stride  # attention requires more than one token
        self.embedding = nn.Sequential(nn.Linear(self.inputs, self.width), nn.LayerNorm(self.width))
        self.cells = nn.ModuleList(_build_cells(settings))
        self.resamplers = nn.ModuleList(
            _build_resampler(self.width << input_level, output_level - input_level)
            for input_level, output_level in pairwise(self.levels)
        )

    def initial_state(self, frame: Tensor) -> SwinLSTMState:
        zeros = [
            make_zero_state(frame, self.width << level, downsampling_factor=1 << level).movedim(1, -1)
            for level in self.levels
        ]
        return SwinLSTMState([CellState(level_zeros, level_zeros) for level_zeros in zeros[:-1]], zeros[-1])

    def step(self, frame: Tensor, state: SwinLSTMState, losses: AuxiliaryLosses) -> SwinLSTMState:
        tokens, memories = self.embedding(frame.movedim(1, -1)), []
        for cell, resampler, memory in zip(self.cells, self.resamplers, state.memories, strict=True):
            memories.append(cell(tokens.to(frame.dtype), memory))
            tokens = resampler(memories[-1].hidden)
        return SwinLSTMState(memories, tokens)

    def decode(self, state: SwinLSTMState, losses: AuxiliaryLosses) -> Tensor:
        return state.top.movedim(-1, 1)


def _build_resampler(width: int, level_change: int) -> nn.Module:
    """Build the layer that halves the grid if `level_change` is positive, and doubles it if it is negative."""
    if level_change > 0:
        return build_patch_merging(width)
    if level_change < 0:
        return build_patch_expanding(width)
    return nn.Identity()


def _build_cells(settings: SwinLSTMSettings) -> list[SwinCell]:
    last_index = sum(settings.depths) - 1

    def build_block(index: int, width: int, heads: int) -> TransformerBlock:
        windows = WindowGrouping((settings.window,) * 2, heads, shifted=index % 2 == 1, locality=settings.locality)
        drop_path = settings.drop_path * min(index, last_index - index) / max(1, last_index // 2)
        return TransformerBlock(width, heads, windows, FeedForward(width, settings.mlp_ratio), drop_path=drop_path)

    widths = [settings.width << level for level in settings.levels[:-1]]
    spans = pairwise(accumulate(settings.depths, initial=0))
    return [
        SwinCell(width, [build_block(index, width, heads) for index in range(*span)])
        for width, heads, span in zip(widths, settings.heads, spans, strict=True)
    ]


def _get_auto_preset(problem_size: ProblemSize) -> dict[str, Any]:
    stack_preset = get_auto_preset(problem_size)
    sizes = {"depths": (2 * stack_preset["layers"] - 2,), "heads": (4,), "mlp_ratio": 2, "drop_path": 0, "locality": 2}
    return sizes | {name: stack_preset[name] for name in ("patch", "width", "weight_decay")}


def _get_paper_preset(problem_size: ProblemSize) -> dict[str, Any]:
    return get_moving_mnist_options(1e-4) | {"history_loss": True}


ARCHITECTURE = Architecture(SwinLSTM, SwinLSTMSettings, {"auto": _get_auto_preset, "paper": _get_paper_preset})
