"""Tracing of a pipeline to ONNX, and execution of the result with onnxruntime."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper
from onnxscript import opset20

from fieldcast.core.errors import ExportError, summarize_exception
from fieldcast.nn.ops.kernel import disable_custom_kernels
from fieldcast.onnx_export.compatibility import DEPLOYMENT_HINT
from fieldcast.onnx_export.layout import ExportedPipeline

OPSET = 20
_MAX_MODEL_BYTES = 2**31 - 1


def trace_pipeline(pipeline: ExportedPipeline, inputs: dict[str, np.ndarray]) -> onnx.ModelProto:
    """Trace `pipeline` to an ONNX model that accepts any batch size. `inputs` is an example batch."""
    layout = pipeline.layout
    example = tuple(torch.tensor(inputs[name][0]) for name in layout.input_names)
    with (
        _wrap_export_errors("ONNX cannot express this model"),
        _suppress_output(),
        disable_custom_kernels(),
        torch.no_grad(),
    ):
        program = torch.export.export(pipeline.eval(), example, strict=False)
        translations: dict[Any, Any] = {torch.ops.aten.hypot.default: _translate_hypot}
        converted = torch.onnx.export(
            program, opset_version=OPSET, custom_translation_table=translations, verbose=False
        )
        assert converted is not None
        model = converted.model_proto
        if model.ByteSize() > _MAX_MODEL_BYTES:
            raise ValueError("a file holds at most 2 GiB")
    _strip_metadata(model.graph)
    model.graph.CopyFrom(_add_batch_axis(model.graph, layout.input_names, layout.output_names))
    return model


def run_graph(path: Path, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
    """Run the ONNX file at `path` on the CPU and return its outputs."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    with _wrap_export_errors("onnxruntime cannot run this model"), _suppress_output():
        return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]).run(None, inputs)


def _translate_hypot(x: Any, y: Any) -> Any:
    return opset20.Sqrt(opset20.Add(opset20.Mul(x, x), opset20.Mul(y, y)))


def _add_batch_axis(unbatched_graph: onnx.GraphProto, inputs: list[str], outputs: list[str]) -> onnx.GraphProto:
    """Wrap `unbatched_graph`, which computes one forecast, in a `Scan` over the batch axis.

    Tracing fixes the batch size wherever a network reads it, as a custom network may. With `Scan` any batch size works,
    and peak memory is that of one forecast.
    """

    def make_batched_info(name: str, value_info: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
        tensor_type = value_info.type.tensor_type
        return helper.make_tensor_value_info(
            name, tensor_type.elem_type, ["batch", *(dim.dim_value for dim in tensor_type.shape.dim)]
        )

    body = onnx.compose.add_prefix_graph(unbatched_graph, "one/")  # avoids collisions with the user's variable names
    scan = helper.make_node("Scan", inputs, outputs, "each forecast", body=body, num_scan_inputs=len(inputs))
    signature = list(map(make_batched_info, inputs, body.input)), list(map(make_batched_info, outputs, body.output))
    return helper.make_graph([scan], "fieldcast", *signature)


def _strip_metadata(graph: onnx.GraphProto) -> None:
    """Remove the exporter's source annotations, which contain local paths and can be larger than the weights."""
    for proto in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        proto.ClearField("metadata_props")
        proto.ClearField("doc_string")


@contextmanager
def _wrap_export_errors(message: str) -> Iterator[None]:
    """Convert any exception to an `ExportError` with `message` and the root cause."""
    try:
        yield
    except Exception as error:  # each exporter layer has its own exception types, and wraps those below it
        root_cause: BaseException = error
        while root_cause.__cause__ is not None:
            root_cause = root_cause.__cause__
        raise ExportError(
            f"{message}: {summarize_exception(root_cause)}.\nFit another network, {DEPLOYMENT_HINT}"
        ) from error


@contextmanager
def _suppress_output() -> Iterator[None]:
    """Suppress the exporter's prints, warnings and logs, which on failure include the entire graph."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
