"""Checks of whether a pipeline can be exported. They run before torch is imported, so they fail fast."""

from fieldcast.core.errors import ExportError, format_list
from fieldcast.forecasters.linear.ridge import LinearForecaster
from fieldcast.forecasters.pipeline import Pipeline
from fieldcast.forecasters.registry import get_model_spec

DEPLOYMENT_HINT = "or deploy the model file, with `fieldcast predict`."


def check_exportable(name: str, pipeline: Pipeline) -> None:
    """Raise an error if `pipeline`, registered as `name`, has no ONNX equivalent."""
    if incompatibility := _find_incompatibility(name, pipeline):
        reason, remedy = incompatibility
        raise ExportError(f"This {name} cannot be exported: {reason}.\n{remedy}, {DEPLOYMENT_HINT}")
    pipeline.check_can_forecast()


def _find_incompatibility(name: str, pipeline: Pipeline) -> tuple[str, str] | None:
    """Return the reason that `pipeline` cannot be exported and a remedy, or None if it can be."""
    spec = get_model_spec(name)
    if spec.selects_models:
        return "it is a weighted ensemble of candidate models", "Fit linear or a single network by name"
    if spec.is_generative:
        return "its forecast is the mean of random samples", "Fit another network"
    if pipeline.external_forecaster:
        return "it corrects an external forecast, whose runs are selected by date", "Pass that as a `known` input"
    if spec.requires_starima_baseline:
        return "its STARIMA baseline has no ONNX implementation", "Fit mlp or another network on linear"
    if not spec.can_export:
        return "only linear and the networks have an ONNX implementation", "Fit one of those"
    if not isinstance(pipeline.baseline, LinearForecaster | None):
        return "linear is the only baseline with an ONNX implementation", "Fit it with baseline linear or none"
    if conserved := pipeline.constraints.conserved:
        reason = f"conserving the total of {format_list(conserved)} requires an iterative search"
        return reason, "Fit it without `conserve`"
    return None
