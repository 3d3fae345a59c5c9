"""Options for training, physics losses and masked pretraining. This module does not import torch."""

from collections.abc import Callable
from math import ceil, cos, pi, prod
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from fieldcast.core.config import Settings, TupleOf, make_field, parse_names, parse_numbers
from fieldcast.core.errors import OptionError
from fieldcast.core.geometry import Geometry
from fieldcast.core.options import FIT_OPTIONS, MASKING_OPTIONS

_WARMUP_STEPS = 20


class TrainingConfig(Settings):
    """Training options. The defaults are those of every `auto` preset.

    Real records overfit within a few epochs, hence the frequent validation and the strong weight decay. The learning
    rate is constant and the weights are averaged, so that training can stop at any step.
    """

    batch_size: int | None = make_field(FIT_OPTIONS["batch_size"], ge=1)
    tile: Annotated[int, Field(ge=16)] | Literal["auto"] | None = Field(
        "auto", description="Cells on a side of the tiles that a grid is cut into. `auto` cuts it if memory is short."
    )
    max_steps: int | None = make_field(FIT_OPTIONS["max_steps"], ge=1)
    epochs: int = Field(200, ge=1, description="Maximum number of epochs, unless max_steps is set.")
    learning_rate: float = Field(3e-3, gt=0, description="AdamW's peak rate.")
    weight_decay: float = Field(1.0, ge=0, description="AdamW's decay, on all but biases and norms.")
    schedule: Literal["constant", "cosine", "one-cycle"] = Field("constant", description="How the rate changes.")
    schedule_steps: int | None = Field(None, ge=1, description="The schedule's length. By default, the whole run.")
    averaging: float = Field(0.99, ge=0, lt=1, description="Decay of the running average of weights; 0 for none.")
    clip_norm: float | None = Field(1.0, gt=0, description="The largest gradient norm.")
    validate_every: int | None = Field(50, ge=1, description="Steps between validations; none for once an epoch.")
    patience: int | None = Field(6, ge=1, description="Validations without gain after which training stops.")
    calendar: bool = Field(True, description="Show the network the time of day, week and year.")
    residuals_only: bool = Field(
        False, description="Show the network the baseline's past errors, and no variable or static field."
    )
    echoes: TupleOf[Annotated[int, Field(ge=1, le=10**6)]] = Field(
        (), description="Also show, for each lead, the targets so many steps before it, such as a day and a week."
    )
    location_channels: int = Field(4, ge=0, le=256, description="Channels of the learned map of the locations.")
    zero_start: bool = Field(True, description="Start the last layer at zero. With a baseline it always does.")
    objective: Literal["point", "quantile", "gaussian"] = Field(
        "point", description="Learn the mean alone, or with it each value's quantiles or standard deviation."
    )
    mc_dropout: float = Field(
        0, ge=0, lt=1, description="Rate of Monte Carlo dropout before the last layer, in training and for members."
    )
    ensemble: int = Field(1, ge=1, le=100, description="How many networks to train, from different seeds.")
    member_steps: TupleOf[PositiveInt] = Field((), description="The most steps for each network of an ensemble.")
    member_schedule_steps: TupleOf[PositiveInt] = Field((), description="The length of each one's schedule.")
    precision: Literal["auto", "float32", "bfloat16"] = Field(
        "auto", description="`auto` trains in bfloat16 where the hardware has it."
    )
    compile: Literal["auto"] | bool = Field(
        "auto", description="Train through `torch.compile`. `auto` does so on a GPU, if the run is sure to be long."
    )

    @model_validator(mode="after")
    def _validate_member_options(self) -> Self:
        for name in ("member_steps", "member_schedule_steps"):
            if (count := len(getattr(self, name))) and not count == self.ensemble > 1:
                raise ValueError(f"{name} needs an ensemble with one network for each value, not {self.ensemble}")
        return self

    def select_member(self, index: int) -> Self:
        """Return the options of the network at `index` of an ensemble."""
        overrides = {"schedule_steps": self.member_schedule_steps[index]} if self.member_schedule_steps else {}
        if self.member_steps:
            overrides["max_steps"] = min(self.member_steps[index], self.max_steps or self.member_steps[index])
        return self.model_copy(update=overrides)

    def compute_learning_rate(self, step: int, fraction_done: float) -> float:
        """Return the learning rate at `step`, when `fraction_done` of the schedule is complete."""
        if self.schedule == "constant":
            return self.learning_rate * min(1, (step + 1) / _WARMUP_STEPS)
        if self.schedule == "cosine":
            return _interpolate_cosine(self.learning_rate, 0, fraction_done)
        if fraction_done < 0.3:  # the shape of torch's OneCycleLR
            return _interpolate_cosine(self.learning_rate / 25, self.learning_rate, fraction_done / 0.3)
        return _interpolate_cosine(self.learning_rate, self.learning_rate / 25e4, (fraction_done - 0.3) / 0.7)


def _interpolate_cosine(start: float, end: float, fraction_done: float) -> float:
    return end + (start - end) * (1 + cos(pi * min(fraction_done, 1))) / 2


def _parse_velocity(value: Any) -> Any:
    if value is None:
        return None
    components = parse_names(value.strip("() ")) if isinstance(value, str) else parse_numbers(value)
    if len(components) != 2:
        raise ValueError("it should be (u, v): two numbers, or the names of two variables")
    return tuple(map(_parse_number_or_name, components))


def _parse_number_or_name(component: Any) -> Any:
    try:
        return float(component)
    except (TypeError, ValueError):
        return component


class PhysicsLossConfig(Settings):
    """Physics loss options.

    A velocity or diffusivity adds the residual of dc/dt + u . grad(c) = diffusivity * laplacian(c).
    """

    velocity: Annotated[tuple[float | str, float | str] | None, BeforeValidator(_parse_velocity)] = Field(
        None, description="Eastward and northward velocity that advects the targets: numbers in m/s, or two variables."
    )
    diffusivity: float = Field(0, ge=0, description="Diffusion coefficient of the targets, in m2/s.")
    advected: Annotated[tuple[str, ...], BeforeValidator(parse_names)] = Field(
        (), description="The targets that obey the equation. By default all but the velocity and any direction."
    )
    physics_weight: float = Field(0.1, ge=0, description="Weight of the equation's residual in the loss.")
    extra_loss: Callable[..., Any] | None = Field(
        None, description="A function from a batch's fields, in the data's units, to an additional loss term."
    )

    @property
    def has_equation(self) -> bool:
        return self.velocity is not None or self.diffusivity > 0

    @model_validator(mode="after")
    def _require_equation(self) -> Self:
        if not self.has_equation and (
            self.advected or ("physics_weight" in self.model_fields_set and self.physics_weight)
        ):
            raise ValueError("`physics_weight` and `advected` need a `velocity` or a `diffusivity`")
        return self


class MaskingConfig(Settings):
    """Masked-autoencoder options.

    A tube is a patch or station over several steps; single values are too easy to infer.
    """

    mask_ratio: float = make_field(MASKING_OPTIONS["mask_ratio"], gt=0, lt=1)
    mask_patch: int = make_field(MASKING_OPTIONS["mask_patch"], ge=1, le=10000)
    mask_steps: int | None = make_field(MASKING_OPTIONS["mask_steps"], ge=1)

    def sample_mask(self, history: int, geometry: Geometry, rng: np.random.Generator) -> np.ndarray:
        """Return a mask of shape (step, location), with at least one masked tube and one visible tube."""
        sides = history, *(geometry.shape if geometry.is_grid else (geometry.size,))
        tube = self.mask_steps or ceil(history / 3), *([self.mask_patch] * 2 if geometry.is_grid else [1])
        counts = [ceil(side / length) for side, length in zip(sides, tube, strict=True)]
        if (total := prod(counts)) < 2:
            raise OptionError(
                f"With mask_steps={tube[0]} and mask_patch={self.mask_patch}, one tube covers the whole window.\n"
                "Lower them, or lengthen the history."
            )
        is_masked = rng.permutation(total).reshape(counts) < np.clip(round(self.mask_ratio * total), 1, total - 1)
        tube_indices = (np.arange(side) // length for side, length in zip(sides, tube, strict=True))
        return is_masked[np.ix_(*tube_indices)].reshape(history, -1)
