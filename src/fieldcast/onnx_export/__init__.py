"""Export of a fitted pipeline as an ONNX graph."""
