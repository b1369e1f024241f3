"""The runtime's interface: frames in, results out, across changes of release."""

import logging
import os
import time
from typing import Any, Iterable, Iterator, List, Mapping, Optional, Tuple, Union

from orchestrate_runtime.arrays import Array, Tensors, np
from orchestrate_runtime.errors import EngineError, FrameError
from orchestrate_runtime.memory import Slot
from orchestrate_runtime.pipeline import Pipeline

FOLLOW_SECONDS = 1.0
_log = logging.getLogger("orchestrate_runtime")


class Model:
    """An engine with its manifest. Use it from one thread at a time.

    For each frame, a detector gives `Detections` in the frame's pixels, a classifier an array of
    probabilities, and any other model its outputs by name.

    `threshold` is the lowest score, and `iou` the overlap at which NMS drops a box. With `follow`,
    it calls `reload` between frames, about once a second, and keeps its engine if that fails.
    """

    def __init__(
        self,
        path: Union[str, "os.PathLike[str]"],
        *,
        threshold: Optional[float] = None,
        iou: Optional[float] = None,
        follow: bool = False,
        cuda_graph: bool = True,
    ) -> None:
        for name, value in (("threshold", threshold), ("iou", iou)):
            if value is not None and not 0 <= value <= 1:
                raise ValueError(f"`{name}` is {value}. Give a number from 0 to 1.")
        self._link = os.path.abspath(path)
        self._settings = threshold, iou, cuda_graph
        self._next_look = time.monotonic() + FOLLOW_SECONDS if follow else float("inf")
        self._loaded = self._look()
        self._refused: object = None
        self._pipeline = Pipeline(self._loaded[0], *self._settings)

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __call__(self, frame: Array) -> Any:
        pipeline, frames = self._current(), (frame,)
        pipeline.start(frames, pipeline.engine.slot)
        return pipeline.finish(frames, pipeline.engine.slot)[0]

    def batch(self, frames: Iterable[Array]) -> List[Any]:
        """A result for each frame. They run as many at a time as the engine was built for."""
        buffer, pipeline, results = self.frame_buffer, self._pipeline, []
        # Another frame would overwrite one that is in the engine's own buffer.
        frames = [np.copy(each) if _overlaps(each, buffer) else each for each in frames]
        size = pipeline.manifest.max_batch
        for start in range(0, len(frames), size):
            pipeline.start(frames[start : start + size], pipeline.engine.slot)
            results += pipeline.finish(frames[start : start + size], pipeline.engine.slot)
        return results

    def stream(self, frames: Iterable[Array]) -> Iterator[Tuple[Array, Any]]:
        """Each frame with its result. The next is prepared and copied while the GPU does this one.

        So a result comes one frame later than from a plain call.
        """
        gpu = self._current().engine.gpu
        slots = Slot(gpu), Slot(gpu)
        waiting: List[Tuple[Pipeline, Array, Slot]] = []
        try:
            for number, frame in enumerate(frames):
                pipeline, slot = self._current(), slots[number % 2]
                try:
                    pipeline.start([frame], slot, overlap=True)
                except FrameError:
                    if waiting:  # The frame before it was sound.
                        yield self._finish(*waiting.pop())
                    raise
                waiting.append((pipeline, frame, slot))
                if len(waiting) == 2:
                    yield self._finish(*waiting.pop(0))
            if waiting:
                yield self._finish(*waiting.pop())
        finally:
            for _, _, slot in waiting:  # The GPU may still be writing into it.
                with gpu:
                    slot.finished.synchronize()

    def infer(self, inputs: Tensors) -> Tensors:
        """Run the engine on whole tensors, by name, with no preprocessing and no decoding."""
        pipeline = self._current()
        if not isinstance(inputs, Mapping):
            raise TypeError(
                f"Give the inputs by name, as in {{{pipeline.manifest.input!r}: array}}."
            )
        return pipeline.engine.infer({name: np.asarray(each) for name, each in inputs.items()})

    @property
    def frame_buffer(self) -> Optional[Array]:
        """The pinned memory that an end-to-end engine reads. A frame put there needs no copy.

        Other engines have none, nor have those from before TensorRT 8.5.
        """
        pipeline = self._current()
        if not pipeline.manifest.end_to_end:
            return None
        buffer: Array = pipeline.inputs(pipeline.engine.slot, 1)[0]
        return buffer if buffer.dtype == np.uint8 else None

    @property
    def path(self) -> str:
        """The engine that is loaded, in its own release's folder."""
        return self._pipeline.path

    @property
    def names(self) -> List[str]:
        return self._pipeline.manifest.names

    @property
    def uses_cuda_graph(self) -> bool:
        return self._pipeline.close.alive and self._pipeline.engine.uses_cuda_graph

    def reload(self) -> bool:
        """Load the engine that the path leads to now, if it is another. Returns whether it was.

        The new one must load, run and take the last frame's size. A failure changes nothing.
        """
        self._require_open()
        found = self._look()
        if found == self._loaded:
            return False
        pipeline = Pipeline(found[0], *self._settings)
        if self._pipeline.last_size:
            pipeline.accept_size(self._pipeline.last_size)
        self._pipeline, self._loaded = pipeline, found
        return True

    def close(self) -> None:
        self._pipeline.close()

    def _current(self) -> Pipeline:
        self._require_open()
        if time.monotonic() >= self._next_look:
            found = self._look()
            try:
                if found != self._refused and self.reload():
                    _log.info("Now running %s.", self.path)
            except (EngineError, FrameError) as error:
                self._refused = found
                _log.error("Still running %s. %s", self.path, error)
            self._next_look = time.monotonic() + FOLLOW_SECONDS
        return self._pipeline

    def _finish(self, pipeline: Pipeline, frame: Array, slot: Slot) -> Tuple[Array, Any]:
        self._require_open()
        return frame, pipeline.finish([frame], slot)[0]

    def _require_open(self) -> None:
        if not self._pipeline.close.alive:
            raise EngineError(f"{self._link} has been closed.")

    def _look(self) -> Tuple[str, object]:
        """The engine's path and what tells its files from others there.

        The folder is resolved once, so that all the files come from one release.
        """
        folder, name = os.path.split(self._link)
        path = os.path.join(os.path.realpath(folder), name)
        # A link to an engine has no manifest beside it.
        if not os.path.exists(path + ".json"):
            path = os.path.realpath(path)
        try:
            files = [os.stat(path), os.stat(path + ".json")]
        except OSError:
            return path, None
        return path, [(file.st_ino, file.st_size, file.st_mtime_ns) for file in files]


def _overlaps(frame: object, buffer: Optional[Array]) -> bool:
    return (
        buffer is not None and isinstance(frame, np.ndarray) and np.may_share_memory(frame, buffer)
    )
