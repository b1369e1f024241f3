"""MODNet, the portrait matting network, as PyTorch exports it."""

from orchestrator.formats.base import Format

FORMAT = Format("modnet", default_generation="trt7", options=["preprocessing"])
