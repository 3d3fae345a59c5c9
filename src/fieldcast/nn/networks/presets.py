"""Presets shared by the small networks, which treat each location as a separate training example."""

from math import prod
from typing import Any

from fieldcast.nn.architecture import PUBLISHED_OPTIONS, ProblemSize

_SERIES_PER_BATCH = 1024
"""Target number of (window, location) pairs per batch. With fewer, overhead dominates and gradients are noisy."""


def get_small_network_preset(problem_size: ProblemSize) -> dict[str, Any]:
    """Return the `auto` preset. Dropout replaces part of the weight decay.

    Full weight decay makes a network without normalization layers underfit.
    """
    return _choose_batch_options(problem_size) | {"dropout": 0.1, "weight_decay": 0.3}


def get_default_paper_preset(problem_size: ProblemSize) -> dict[str, Any]:
    """Return options for a paper that specifies none: Adam at its default rate, with a patience of 10 epochs."""
    return {**PUBLISHED_OPTIONS, **_choose_batch_options(problem_size), "learning_rate": 1e-3, "patience": 10}


def get_residual_hybrid_preset(problem_size: ProblemSize) -> dict[str, Any]:
    """Return the preset of the GSTARIMA-DNN hybrid, whose network sees only the baseline's residuals."""
    options = get_default_paper_preset(problem_size)
    del options["baseline"]
    return options | {"residuals_only": True}


def _choose_batch_options(problem_size: ProblemSize) -> dict[str, Any]:
    """Choose the batch size and precision.

    Fewer locations give more windows per batch, up to a quarter of all windows. Only large batches gain from bfloat16.
    """
    location_count = prod(problem_size.grid)
    window_count = min(
        _SERIES_PER_BATCH * (16 if problem_size.has_accelerator else 1) // location_count,
        problem_size.window_count // 4,
    )
    return {
        "batch_size": max(2, window_count),
        "precision": "auto" if location_count >= _SERIES_PER_BATCH else "float32",
    }
