"""MODNet, the portrait matting network, as PyTorch exports it."""
