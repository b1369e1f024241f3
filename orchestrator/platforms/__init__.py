"""Boards, JetPacks and GPUs, and which TensorRT each can build with. No I/O."""
