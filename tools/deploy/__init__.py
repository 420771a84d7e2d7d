"""`rightnet deploy`: a trained agent as one ONNX file."""
