"""How a planned engine is fed image files in a job, and how its outputs are read back."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from orchestrator.arrays import Tensors
from orchestrator.building.context import Context
from orchestrator.building.jobs import JobResult, run_engine
from orchestrator.building.verifiers import verifier_for
from orchestrator.data.batches import Batcher
from orchestrator.data.npz import read_outputs, write_tensors
from orchestrator.end_to_end.interface import EndToEnd, end_to_end_of
from orchestrator.graph.reference import Reference
from orchestrator.heads.base import Head
from orchestrator.options import Size
from orchestrator.planning.plan import Plan
from orchestrator.store.engines import Entry
from orchestrator.verification.verifier import BaseVerifier


@dataclass(frozen=True)
class EngineIO:
    plan: Plan

    @cached_property
    def batcher(self) -> Batcher:
        model = self.plan.model
        return self._end_to_end.batcher if self._end_to_end else model.batcher(model.reference())

    @property
    def network_size(self) -> Size:
        """With `--frame`, that is not the size which the engine takes."""
        return (self._end_to_end.network if self._end_to_end else self.batcher).size

    @property
    def head(self) -> Head:
        return self._end_to_end.head if self._end_to_end else self.plan.head

    def run(
        self, entry: Entry, images: Sequence[Path], context: Context, scratch: Path
    ) -> JobResult:
        """Run the engine on the generated input that a build is timed on, then the images."""
        feeds = [scratch / "timed.npz"]
        write_tensors(feeds[0], self._verifier.feeds[0].tensors)
        for number, batch in enumerate(self.batcher.batches(images) if images else ()):
            feeds.append(scratch / f"images-{number}.npz")
            write_tensors(feeds[-1], batch)
        files = entry.manifest.delivered_paths(entry.engine)
        done = run_engine(files, self.plan.options.dla, feeds, self.plan.runner, context, scratch)
        if done.failure:
            raise done.failure
        return done

    def engine_outputs(self, images: Sequence[Path], out: Path) -> Iterator[Tensors]:
        """Each image's, from the collected `out` folder of a `run`."""
        feeds = range(1, 1 + len(range(0, len(images), self.batcher.shape[0])))
        batches = (self._verifier.as_reference(read_outputs(out, number)) for number in feeds)
        outputs = self.batcher.by_image(batches, len(images))
        if self.plan.route.name != "native":
            return outputs
        shapes = self.plan.model.reference().item_shapes  # Those parsers pad every shape with ones.
        return ({k: v.reshape(shapes[k]) for k, v in each.items()} for each in outputs)

    def fp32_outputs(self, images: Sequence[Path]) -> Iterator[Tensors]:
        """What the engine should give, by the FP32 graph on onnxruntime."""
        if self._end_to_end:
            return self.batcher.run(self._end_to_end.reference, images)
        return self.batcher.run(Reference(self.plan.model.reference()), images)

    @cached_property
    def _end_to_end(self) -> EndToEnd | None:
        return end_to_end_of(self.plan.model, self.plan.options, self.plan.route.tensorrt)

    @cached_property
    def _verifier(self) -> BaseVerifier:
        model, route = self.plan.model, self.plan.route
        renamed = None
        if route.name == "native":
            with TemporaryDirectory() as scratch:
                renamed = model.native_source(route, Path(scratch)).outputs
        return verifier_for(model, self.plan.strategy, route.tensorrt, renamed, None)
