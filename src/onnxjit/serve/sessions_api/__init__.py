"""The sessions API of onnxruntime-server."""
