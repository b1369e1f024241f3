"""One loaded engine between frames and results: preprocess, run, decode."""

import weakref
from typing import Any, List, Optional, Sequence, Tuple

from orchestrate_runtime.arrays import Array, Tensors, item_of, np
from orchestrate_runtime.decoding import DEFAULT_IOU, DEFAULT_LIMIT, DEFAULT_THRESHOLD
from orchestrate_runtime.errors import EngineError, FrameError
from orchestrate_runtime.frames import InputFormat, InputWriter, WidthHeight
from orchestrate_runtime.layouts import class_scores, probabilities
from orchestrate_runtime.loading import load_engine
from orchestrate_runtime.manifest import EngineManifest
from orchestrate_runtime.memory import Slot

_WARM_UP_RUNS = 2  # The second records the CUDA graph.


class Pipeline:
    def __init__(
        self, path: str, threshold: Optional[float], iou: Optional[float], cuda_graph: bool
    ) -> None:
        self.path, self.manifest = path, EngineManifest.read(path)
        self.last_size: Optional[WidthHeight] = None
        self._filter = self._choose_filter(threshold, iou)
        try:
            self.engine = load_engine(path, self.manifest.values, cuda_graph)
        except (LookupError, TypeError):
            raise EngineError(f"{path}.json is not a whole manifest. Build it again.") from None
        self.close = weakref.finalize(self, self.engine.close)
        self._shapes = {n: self.manifest.shapes(n) for n in range(1, self.manifest.max_batch + 1)}
        if self.manifest.format:
            self._writer = InputWriter(self.manifest.format)
        # The largest batch comes first, so that no later one needs more memory.
        for batch in (self.manifest.max_batch, *[1] * _WARM_UP_RUNS):
            self.inputs(self.engine.slot, batch)
            self.engine.start(self.engine.slot)
            self.engine.finish(self.engine.slot)

    def inputs(self, slot: Slot, batch: int) -> Array:
        """The slot's array for at least that many images."""
        inputs = self.engine.prepare(slot, self._shapes[batch])
        self.manifest.fill_constants(inputs)
        return inputs[self.manifest.input]

    def start(self, frames: Sequence[Array], slot: Slot, overlap: bool = False) -> None:
        form, images = self._format, self.inputs(slot, len(frames))
        for index, frame in enumerate(frames):
            self._check(frame, form)
            self._writer.write(frame, images[index])
        self.engine.start(slot, overlap)

    def accept_size(self, frame: WidthHeight) -> None:
        """Raise unless the engine takes frames of that size."""
        built, size = self.manifest.end_to_end, self._format.size
        if built and built["frame"] and frame != size:
            given = "{}x{}".format(*frame)
            raise FrameError(
                f"{self.path} takes frames of {size[0]}x{size[1]}, but this is {given}. "
                f"Build it with --frame {given}, or with no --frame for any size."
            )
        self.last_size = frame

    def finish(self, frames: Sequence[Array], slot: Slot) -> List[Any]:
        batch = len(slot.inputs.tensors[self.manifest.input])
        outputs = self.engine.finish(slot)
        return [self._read(item_of(outputs, n, batch), frame) for n, frame in enumerate(frames)]

    @property
    def _format(self) -> InputFormat:
        if not self.manifest.format:
            raise EngineError(
                f"{self.path} does not say how a frame becomes its input. Build it with a preset "
                "or a preprocessing table, or give `infer` the tensors."
            )
        return self.manifest.format

    def _read(self, outputs: Tensors, frame: Array) -> Any:
        manifest, form = self.manifest, self._format
        if manifest.decoder:
            size = frame.shape[1], frame.shape[0]
            found = manifest.decoder.detect_in_frame(outputs, form, size, *self._filter)
            found.names = manifest.names
            return found
        if manifest.is_classifier:
            for name in class_scores({name: tensor.shape for name, tensor in outputs.items()}):
                return probabilities(outputs[name])
        return {name: tensor.copy() for name, tensor in outputs.items()}

    def _check(self, frame: object, form: InputFormat) -> None:
        wanted = "a uint8 array of height x width x 3, in BGR as OpenCV gives it"
        if not isinstance(frame, np.ndarray):
            found = "None, as from a failed read" if frame is None else type(frame).__name__
            raise FrameError(f"A frame is {wanted}, but this is {found}.")
        is_grey = frame.ndim == 2 and form.channels == 1
        if frame.dtype != np.uint8 or not frame.size or not (is_grey or frame.shape[2:] == (3,)):
            found = f"{frame.dtype} of {' x '.join(map(str, frame.shape)) or 'one value'}"
            several = " For several frames, call `batch`." if frame.ndim == 4 else ""
            raise FrameError(f"A frame is {wanted}, but this is {found}.{several}")
        self.accept_size((frame.shape[1], frame.shape[0]))

    def _choose_filter(
        self, threshold: Optional[float], iou: Optional[float]
    ) -> Tuple[float, float, int]:
        built = self.manifest.end_to_end
        if not built:
            return (
                DEFAULT_THRESHOLD if threshold is None else threshold,
                DEFAULT_IOU if iou is None else iou,
                DEFAULT_LIMIT,
            )
        if threshold is not None and threshold < built["score_threshold"]:
            raise EngineError(
                f"{self.path} drops scores under {built['score_threshold']:g} itself. "
                f"Build it with --score-threshold {threshold:g}, or leave out `threshold`."
            )
        if iou is not None and built["iou_threshold"] not in (None, iou):
            raise EngineError(
                f"{self.path} does its own NMS, at an IoU of {built['iou_threshold']:g}. "
                f"Build it with --iou-threshold {iou:g}, or leave out `iou`."
            )
        return threshold or 0, 1, built["max_detections"]
