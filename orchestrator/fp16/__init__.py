"""Making FP16 right: which layers to pin in FP32, and why an engine's outputs diverge."""
