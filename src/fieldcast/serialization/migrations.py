"""Migrations of a model file's tree from each released format to the next. No other module knows an old name."""

from collections.abc import Callable
from typing import Any

_FORMAT_1_KINDS = {
    "seen": "training-coverage",
    "clock": "time-axis",
    "cycles": "harmonic-regression",
    "terms": "harmonic-basis",
    "matrix": "sparse-matrix",
    "given-weights": "custom-weights",
    "centring": "series-statistics",
    "features": "lag-features",
    "own-regressor": "custom-regressor",
    "learner-settings": "regressor-settings",
    "bounded": "constraint-transform",
    "deseasoned": "deseasonalizer",
    "standardised": "standard-scaler",
    "hybrid": "residual-corrector",
    "pretrained": "masked-autoencoder",
    "spread": "error-scale",
    "growth": "error-growth",
    "score-table": "conformal-quantiles",
    "strata": "stratified-quantiles",
    "dryness": "zero-probability",
    "patterns": "gaussian-copula",
    "outside": "external-forecaster",
    "blend": "weighted-ensemble",
    "restored": "original-scale",
    "scales": "multiscale-features",
    "encoding": "input-encoder",
}
"""The format 2 name of each kind that was renamed."""

_FORMAT_1_FIELDS = {
    "model": {
        "reading": "read_options",
        "seen": "training_coverage",
        "reference": "persistence_model",
        "extremes": "target_range",
    },
    "seen": {"following": "remaining_step_counts"},
    "schema": {"clock": "time_axis", "double": "is_float64"},
    "variable": {"circular": "is_circular", "interpolated": "is_interpolated"},
    "geometry": {"wraps": "periodic_axes", "geographic": "is_geographic"},
    "cycles": {"terms": "basis"},
    "terms": {"weekend": "is_weekend_only", "shares": "shrinkage_factors"},
    "persistence": {"repeats": "lookback_periods"},
    "seasonal-naive": {"repeats": "lookback_periods"},
    "var": {
        "memory": "autocorrelation",
        "shocks": "innovation_covariance",
        "own_weights": "residual_weights",
        "own_shocks": "residual_variances",
    },
    "matrix": {"starts": "row_starts"},
    "star": {"centring": "series_statistics", "trust": "resumed_weights", "remarks": "fit_warnings"},
    "starima": {"centring": "series_statistics", "trust": "resumed_weights", "remarks": "fit_warnings"},
    "gstar": {"centring": "series_statistics", "trust": "resumed_weights", "remarks": "fit_warnings"},
    "gstarima": {"centring": "series_statistics", "trust": "resumed_weights", "remarks": "fit_warnings"},
    "centring": {"live": "is_active"},
    "estimates": {"penalised": "is_penalized", "clustered": "is_clustered"},
    "features": {"area": "use_area_mean", "nearest": "nearest_stations", "levels": "use_neighbor_levels"},
    "random-forest": {"regression": "regressor", "shares": "correction_weights", "samples": "training_sample_size"},
    "svr": {"regression": "regressor", "shares": "correction_weights", "samples": "training_sample_size"},
    "gradient-boosting": {"regression": "regressor", "shares": "correction_weights", "samples": "training_sample_size"},
    "own-regressor": {"regression": "regressor", "shares": "correction_weights", "samples": "training_sample_size"},
    "trees": {"start": "intercepts"},
    "support-vectors": {"centre": "center", "stretch": "feature_scale"},
    "optical-flow": {"repeats": "lookback_periods"},
    "bounded": {"given": "custom_bounds", "usual": "mean_field", "reach": "lookback_steps"},
    "hybrid": {"shares": "correction_weights", "testable": "validated_lead_count"},
    "neural": {"trained": "training_result"},
    "generative": {"unseen": "unobserved_mask", "trained": "training_result"},
    "pretrained": {"corrects": "has_baseline", "trained": "training_result"},
    "esn": {
        "settled": "selected_settings",
        "patterns": "error_eofs",
        "deviation": "error_std",
        "dissent": "network_weights",
        "rest": "residual_weights",
    },
    "reservoir": {"inputs": "input_weights", "links": "recurrent_weights"},
    "calibration": {
        "forecasts": "forecast_count",
        "spreads": "scale_models",
        "strata": "quantile_models",
        "patterns": "copula",
        "shares": "variance_fractions",
        "dryness": "zero_models",
    },
    "spread": {
        "leads": "lead_errors",
        "growth": "growth_curve",
        "width": "max_error",
        "places": "location_factors",
        "presumed": "prior_factors",
        "little_known": "is_undersampled",
        "activity": "mean_volatility",
        "level": "mean_forecast",
        "own": "model_spread",
        "cycles": "covered_cycles",
    },
    "growth": {"sizes": "mean_errors", "places": "location_factors"},
    "score-table": {"counts": "effective_counts"},
    "dryness": {"chances": "probabilities", "smallest": "min_positive_value"},
    "outside": {"lacking": "missing_location_count"},
    "auto": {
        "inner": "pipeline",
        "settled": "selected_options",
        "trials": "candidate_results",
        "reasons": "selection_notes",
    },
    "multiscale-regression": {"scales": "features"},
    "scales": {
        "reach": "lookback_steps",
        "anchored": "is_anchored",
        "waves": "harmonics",
        "centre": "center",
        "swing": "seasonal_variance",
        "neighbours": "neighbors",
        "traits": "location_features",
    },
    "encoding": {"flagged": "masked_variables", "echoes": "seasonal_lags", "shifts": "phase_offsets"},
}
"""For each format 1 kind, the format 2 name of each field that was renamed."""

_FORMAT_1_LAYERS = {
    "ask": "query_projection",
    "offer": "key_value_projection",
    "project": "qkv_projection",
    "mix": "output_projection",
    "inward": "encoder",
    "outward": "decoder",
    "attend": "attention",
    "attend_scale": "attention_scale",
    "widen": "up_projection",
    "narrow": "down_projection",
    "plain": "unshifted",
    "change": "residual_branch",
    "places": "location_grouping",
    "recalls": "cross_attention_blocks",
    "readers": "level_projections",
    "doublings": "upsamplers",
    "resizings": "resamplers",
    "length": "magnitude",
    "table": "bias_table",
    "codes": "lead_embeddings",
    "code": "level_embedding",
    "times": "time_embeddings",
    "finest": "finest_projection",
    "carry": "memory_projection",
    "connected": "dense",
    "from_neighbours": "from_neighbors",
    "neighbours": "neighbors",
}
"""The format 2 name of each renamed component of a `state_dict` key, in the built-in networks."""

_FORMAT_1_TRANSFORM_KINDS = ("bounded", "deseasoned", "standardised", "restored")
"""The kinds that held the next stage as `inner`, and are the `transforms` of a pipeline in format 2."""

_FORMAT_1_TRAINING_KEYS = {"parameters": "parameter_count", "reason": "stop_reason", "corrects": "has_baseline"}
"""The renamed keys of a network's training result, which was a dictionary and is a `training-report` in format 2."""

_NETWORK_KINDS = ("neural", "generative", "pretrained")


_FORMAT_1_TRAINING_OPTIONS = (
    *("batch_size", "tile", "max_steps", "epochs", "learning_rate", "weight_decay", "schedule", "schedule_steps"),
    *("averaging", "clip_norm", "validate_every", "patience", "calendar", "residuals_only", "echoes"),
    *("location_channels", "zero_start", "objective", "mc_dropout", "ensemble", "member_steps"),
    *("member_schedule_steps", "precision", "compile"),
)
_FORMAT_1_MASKING_OPTIONS = ("mask_ratio", "mask_patch", "mask_steps")
_FORMAT_1_RESOLVED_OPTIONS = {
    "max_steps": "step_count",
    "batch_size": "batch_size",
    "tile": "tile",
    "compile": "is_compiled",
    "schedule_steps": "schedule_steps",
}
"""The field of the training report for each option that format 1 overwrote with its resolved value."""


def migrate_tree(tree: Any, version: int) -> Any:
    """Return `tree`, the parsed JSON of a file in format `version`, in the current format. Tensors are unchanged."""
    for migrate in _MIGRATIONS[version - 1 :]:
        tree = migrate(tree)
    return tree


def _migrate_format_1(node: Any) -> Any:
    """Return a format 1 `node` and its descendants in format 2."""
    match node:
        case list():
            return [_migrate_format_1(item) for item in node]
        case {"dict": dict(items)}:
            return {"dict": {key: _migrate_format_1(item) for key, item in items.items()}}
        case {"kind": kind, "fields": dict(items)}:
            names = _FORMAT_1_FIELDS.get(kind, {})
            fields: dict[Any, Any] = {names.get(name, name): _migrate_format_1(item) for name, item in items.items()}
            if kind in _NETWORK_KINDS:
                entries = fields["training_result"]["dict"]
                report = {_FORMAT_1_TRAINING_KEYS.get(key, key): value for key, value in entries.items()}
                fields["training_result"] = {"kind": "training-report", "fields": report}
                _split_network_options(fields)
            if kind in _NETWORK_KINDS and fields["name"] != "own-network":
                weights = fields["weights"]["dict"]
                fields["weights"] = {"dict": {_rename_layers(key): tensor for key, tensor in weights.items()}}
            if kind == "model" and fields["name"] != "own-network":
                _rename_frozen_layers(fields["options"]["dict"])
            migrated = {"kind": _FORMAT_1_KINDS.get(kind, kind), "fields": fields}
            if kind in _FORMAT_1_TRANSFORM_KINDS:
                return _prepend_transform(migrated, fields.pop("inner"))
            return migrated
    return node


def _split_network_options(fields: dict[str, Any]) -> None:
    """Divide a network's `options`, in place, into its settings, its training config and the results of training."""
    options = fields.pop("options")["dict"]
    results = {field: options[name] for name, field in _FORMAT_1_RESOLVED_OPTIONS.items() if name in options}
    fields["training_result"]["fields"] |= results
    training = {name: options.pop(name) for name in _FORMAT_1_TRAINING_OPTIONS if name in options}
    fields["training_config"] = {"kind": "training-settings", "fields": training}
    if masking := {name: options.pop(name) for name in _FORMAT_1_MASKING_OPTIONS if name in options}:
        fields["masking"] = {"kind": "masking-settings", "fields": masking}
    fields["settings"] = {"dict": options}


def _prepend_transform(transform: Any, inner: Any) -> Any:
    """Return the pipeline that applies `transform` before `inner`, which may be a pipeline or another forecaster."""
    if inner["kind"] != "pipeline":
        return {"kind": "pipeline", "fields": {"transforms": [transform], "forecaster": inner}}
    inner["fields"]["transforms"].insert(0, transform)
    return inner


def _rename_frozen_layers(options: dict[str, Any]) -> None:
    """Rename the layers in the `freeze` option in place. It may instead be a fraction, or absent."""
    if isinstance(options.get("freeze"), list):
        options["freeze"] = [_rename_layers(name) for name in options["freeze"]]


def _rename_layers(key: str) -> str:
    return ".".join(_FORMAT_1_LAYERS.get(component, component) for component in key.split("."))


_MIGRATIONS: tuple[Callable[[Any], Any], ...] = (_migrate_format_1,)
"""The migration from format 1, then from format 2, and so on."""
