"""Export of a fitted model as an ONNX file that runs without fieldcast, torch or Python."""

import json
from typing import Any

from fieldcast.api.model import Model, check_fitted
from fieldcast.core.optional import import_optional
from fieldcast.core.version import __version__
from fieldcast.io.paths import SuffixRule, validate_output_path
from fieldcast.onnx_export.compatibility import check_exportable
from fieldcast.runtime.atomic_write import PathLike, write_atomically
from fieldcast.runtime.memory import limit_blas_threads

METADATA_KEY = "fieldcast"


@limit_blas_threads()
def export(model: Model, path: PathLike) -> dict[str, Any]:
    """Write the whole model as an ONNX graph, from recent values and their time to the point forecast.

    Inputs and outputs are in the units of the data, with NaN for missing values. The file is written only if
    onnxruntime reproduces the model's forecast from it.

    Parameters
    ----------
    model
        A fitted `linear` model, or a network whose baseline is `linear` or None.
    path
        The file to write, with the extension .onnx.

    Returns
    -------
    dict
        The `inputs`, `outputs` and `coords`, as in the metadata key "fieldcast" of the file, and the `disagreement`
        with the model, in standard deviations of the anomalies.

    Raises
    ------
    ExportError
        If the model has no ONNX implementation, or the graph does not reproduce its forecast.
    FileError
        If `path` cannot be written, or overlaps the training data.

    Examples
    --------
    >>> model = fc.fit("era5.nc", "linear", target="t2m", period="2020/2022")
    >>> metadata = fc.export(model, "t2m.onnx")
    """
    check_fitted(model, "export")
    validate_output_path(path, model, rule=SuffixRule((".onnx",), "export supports only ONNX"))
    check_exportable(model.name, model.forecaster)
    onnx, *_ = (import_optional(module, "onnx", "Exporting") for module in ("onnx", "onnxscript", "onnxruntime"))
    from fieldcast.onnx_export import graph
    from fieldcast.onnx_export.layout import ExportedPipeline, GraphLayout
    from fieldcast.onnx_export.stages import build_stage
    from fieldcast.onnx_export.verification import VerificationInputs, to_float32

    forecaster = to_float32(model.forecaster)
    assert forecaster.context_length is not None
    layout = GraphLayout(model.schema, forecaster.context_length, model.horizon)
    verification = VerificationInputs.from_forecaster(layout, forecaster, model.training_coverage.last)
    onnx_model = graph.trace_pipeline(
        ExportedPipeline(layout, build_stage(forecaster, verification.record, verification.origins)),
        verification.inputs,
    )
    metadata = {
        "model": model.name,
        "training_period": model.period,
        "reading": model.read_options,
        **layout.to_metadata(),
    }
    metadata_json = json.dumps(metadata, default=str)
    onnx_model.producer_name, onnx_model.producer_version, onnx_model.doc_string = "fieldcast", __version__, repr(model)
    onnx.helper.set_model_props(onnx_model, {METADATA_KEY: metadata_json})
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(onnx_model.SerializeToString())
        disagreement = verification.verify_outputs(forecaster, graph.run_graph(temporary_path, verification.inputs))
    return json.loads(metadata_json) | {"disagreement": disagreement}
