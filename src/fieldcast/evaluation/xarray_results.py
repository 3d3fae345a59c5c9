"""Evaluation results as xarray objects: the loss of each forecast, score maps, and spectra."""

from collections.abc import Mapping

import numpy as np
import xarray as xr

from fieldcast.core.time_axis import get_clip_index
from fieldcast.core.version import __version__
from fieldcast.data.variables import Variable
from fieldcast.evaluation.aggregation import MetricAccumulator
from fieldcast.evaluation.metric_set import MetricSet
from fieldcast.evaluation.metrics.deterministic import compute_ratio
from fieldcast.evaluation.metrics.spatial import compute_wavelengths
from fieldcast.evaluation.metrics.specs import COUNT, MetricSpec
from fieldcast.io.writers.metadata import make_unique_name


def build_loss_array(
    metric_set: MetricSet, accumulators: Mapping[str, MetricAccumulator], origins: np.ndarray
) -> xr.DataArray:
    """Return the mean squared error of each forecast. The coordinate `weight` is its weight in the overall score."""
    model_losses = [np.concatenate(accumulator.losses, axis=1) for accumulator in accumulators.values()]
    errors, weights = np.stack(model_losses, axis=1)
    dims = ("model", "init_time", "lead", "target")
    coords = {
        "model": list(accumulators),
        "init_time": metric_set.schema.time_axis.to_times(origins - 1),
        "lead": np.arange(errors.shape[2]) + 1,
        "target": list(metric_set.targets),
        "weight": (dims[1:], weights[0]),
    }
    if (clip_indices := get_clip_index(origins)).any():
        coords["clip"] = ("init_time", clip_indices)
    return xr.DataArray(compute_ratio(errors, weights), coords, dims, "mse", {"weighting": metric_set.weighting})


def build_spectra(
    metric_set: MetricSet, accumulators: Mapping[str, MetricAccumulator]
) -> tuple[xr.Dataset, xr.Dataset]:
    """Return the mean variance per frame in each band, for the forecasts and the truth: over all leads, and by lead."""
    totals = np.stack([accumulator.total.frames["spectrum"] for accumulator in accumulators.values()])
    counts = sum(np.count_nonzero(batch_losses[1], axis=0) for batch_losses in next(iter(accumulators.values())).losses)
    dims = ("model", "lead", "target", "wavelength")
    coords = {
        "model": list(accumulators),
        "lead": np.arange(totals.shape[1]) + 1,
        "target": list(metric_set.targets),
        "wavelength": ("wavelength", compute_wavelengths(metric_set.schema.geometry.shape), {"units": "cells"}),
    }
    sums = xr.Dataset({"forecast": (dims, totals[..., 0]), "truth": (dims[1:], totals[0, ..., 1])}, coords)
    frames = xr.DataArray(np.where(metric_set.is_circular, 0, counts), dims=dims[1:3])
    overall = _compute_mean_spectra(sums.sum("lead", skipna=False), frames.sum("lead"))
    return overall, _compute_mean_spectra(sums, frames)


def _compute_mean_spectra(sums: xr.Dataset, frames: xr.DataArray) -> xr.Dataset:
    means = sums / frames.where(frames > 0)
    ratios = means["forecast"] / means["truth"].where(means["truth"] > 0)
    return means.assign(ratio=ratios).assign_attrs(weighting="equally weighted")


def build_score_maps(
    metric_set: MetricSet, accumulators: Mapping[str, MetricAccumulator], by_lead: bool, period: str
) -> xr.Dataset:
    """Return variables named `<target>_<score>`, over the model, the lead if `by_lead`, and the target's dimensions."""
    states = [
        accumulator.locations if by_lead else accumulator.locations.sum_over_leads()
        for accumulator in accumulators.values()
        if accumulator.locations
    ]
    model_scores = [metric_set.compute_pointwise_scores(state) | {COUNT: state.observed.counts} for state in states]
    schema, shape = metric_set.schema, states[0].observed.counts.shape
    template = sum((variable.layers for variable in schema.targets), schema.grid)
    used_names: set[object] = {*template.dims, *template.coords}
    axes = {make_unique_name("model", used_names): np.array(list(accumulators))}
    if by_lead:
        axes[make_unique_name("lead", used_names)] = np.arange(shape[0]) + 1
    variables = {}
    for spec in dict.fromkeys(spec for columns in model_scores for spec in columns):
        values = np.stack([columns.get(spec, np.full(shape, np.nan)) for columns in model_scores]).swapaxes(-1, -2)
        for target in schema.targets:
            sizes = {dim: len(labels) for dim, labels in axes.items()} | target.layers.sizes | schema.grid.sizes
            is_target_channel = [variable is target for variable in metric_set.targets.values()]
            target_values = values[..., is_target_channel, :].reshape(tuple(sizes.values()))
            variables[f"{target.name}_{spec.column}"] = tuple(sizes), target_values, _build_attrs(target, spec)
    coords = {
        name: (coordinate.dims, np.copy(coordinate.values), coordinate.attrs)
        for name, coordinate in template.coords.items()
    }
    attrs = {"Conventions": "CF-1.11", "source": f"fieldcast {__version__}", "weighting": "each location alone"}
    return xr.Dataset(variables, {**axes, **coords}, attrs | {"scored_period": period})


def _build_attrs(target: Variable, spec: MetricSpec) -> dict[str, str]:
    attrs = {"long_name": f"{spec.column} of {target.name}"}
    if units := spec.format_cf_units(target.units):
        attrs["units"] = units
    return attrs
