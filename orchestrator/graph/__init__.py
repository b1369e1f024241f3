"""The ONNX graph that every format becomes: reading, building and running it."""
