class EngineError(RuntimeError):
    """An engine cannot be loaded or run here."""


class FrameError(ValueError):
    """A frame is not one that the engine takes."""
