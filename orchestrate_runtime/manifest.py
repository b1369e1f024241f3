"""What an engine's manifest says about feeding it and reading its outputs."""

import json
from typing import Any, Dict, List, Optional, Tuple

from orchestrate_runtime.arrays import Shape, Tensors, np
from orchestrate_runtime.decoding import Decoder
from orchestrate_runtime.errors import EngineError
from orchestrate_runtime.frames import InputFormat
from orchestrate_runtime.layouts import (
    CLASSIFIER,
    LAYOUTS,
    EngineDetections,
    decoder_for,
    prototype_count,
    with_background,
)

SCHEMA_VERSION = 1
_UPGRADE = "Export the runtime again, with the orchestrate that built the engine."


class EngineManifest:
    def __init__(self, values: Dict[str, Any]) -> None:
        self.values = values
        model, engine = values["model"], values["engine"]
        self.end_to_end: Optional[Dict[str, Any]] = values.get("end_to_end")
        self.is_classifier = model.get("layout") == CLASSIFIER
        self._implicit_batch: Optional[int] = engine.get("implicit_batch")
        self._constants: Dict[str, List[float]] = model.get("constants", {})
        self._ranges = {
            tensor["name"]: self._range_of(tensor)
            for tensor in engine["tensors"]
            if tensor["direction"] == "input"
        }
        self.input, *others = [name for name in self._ranges if name not in self._constants]
        _, usual, largest = self._ranges[self.input]
        self.max_batch = largest[0] if largest else 1

        preprocessing = (self.end_to_end or model).get("preprocessing")
        self.format: Optional[InputFormat] = None
        if preprocessing and len(usual) == 4 and not others:
            self.format = InputFormat.of(preprocessing, usual)
        self.decoder = self._decoder()
        rows = LAYOUTS.get(model.get("layout"), (Decoder,))[0]
        classes = model.get("classes")
        has_background = bool(classes) if self.is_classifier else rows.has_background_class
        self.names = with_background(model.get("class_names", ()), classes, has_background)

    @classmethod
    def read(cls, engine: str) -> "EngineManifest":
        path = engine + ".json"
        try:
            with open(path, encoding="utf-8") as file:
                values = json.load(file)
            if values["schema_version"] > SCHEMA_VERSION:
                raise EngineError(f"{path} is newer than this runtime. {_UPGRADE}")
            return cls(values)
        except OSError as error:
            raise EngineError(
                f"{path} cannot be read: {error.strerror}. Name an engine that orchestrate built, "
                "and keep its manifest beside it."
            ) from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise EngineError(f"{path} is not a whole manifest. Build the engine again.") from None

    def shapes(self, batch: int) -> Dict[str, Shape]:
        """Each input's shape for that many frames, at the size that the engine was tuned for."""
        return {
            name: (max(batch, low[0]), *usual[1:]) if low and low[0] != high[0] else usual
            for name, (low, usual, high) in self._ranges.items()
        }

    def fill_constants(self, inputs: Tensors) -> None:
        for name, values in self._constants.items():
            if name in inputs:  # An end-to-end engine has them built in.
                inputs[name][...] = np.resize(values, inputs[name].shape)

    def _range_of(self, tensor: Dict[str, Any]) -> Tuple[Shape, Shape, Shape]:
        """An input's smallest, usual and largest shape."""
        shape, settings = tuple(tensor["shape"]), self.values["model"]["settings"]
        if self._implicit_batch:
            return (1, *shape), (1, *shape), (self._implicit_batch, *shape)
        if -1 not in shape:
            return shape, shape, shape
        if tensor["name"] in settings.get("shape", {}):
            low, usual, high = map(tuple, settings["shape"][tensor["name"]])
            return low, usual, high
        return (1, *shape[1:]), (1, *shape[1:]), (settings.get("batch", 1), *shape[1:])

    def _decoder(self) -> Optional[Decoder]:
        if self.end_to_end:
            return EngineDetections(tuple(self.end_to_end["network_box"]))
        layout = self.values["model"].get("layout")
        if not layout or self.is_classifier:
            return None
        if layout not in LAYOUTS:
            raise EngineError(f"This runtime does not know the layout {layout!r}. {_UPGRADE}")
        shapes = {
            tensor["name"]: tensor["shape"][0 if self._implicit_batch else 1 :]
            for tensor in self.values["engine"]["tensors"]
            if tensor["direction"] == "output"
        }
        return decoder_for(layout, self.values["model"].get("keypoints"), prototype_count(shapes))
