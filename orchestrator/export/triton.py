"""One model of a Triton model repository."""

from collections.abc import Iterator, Sequence
from typing import Any

from orchestrator.errors import Blocked, InputError
from orchestrator.export.engine import LABELS_FILE, ExportedEngine
from orchestrator.export.folder import Content, ExportFolder
from orchestrator.export.literals import quoted
from orchestrator.store.manifest import EndToEndRecord
from orchestrator.values import Tensor

_VERSION = "1"
_DATA_TYPES = {
    "float32": "TYPE_FP32",
    "float16": "TYPE_FP16",
    "bfloat16": "TYPE_BF16",
    "int8": "TYPE_INT8",
    "uint8": "TYPE_UINT8",
    "int32": "TYPE_INT32",
    "int64": "TYPE_INT64",
    "bool": "TYPE_BOOL",
}


def triton_folder(engines: Sequence[ExportedEngine]) -> ExportFolder:
    """`engines` are builds of one model, each for another compute capability."""
    for engine in engines:
        engine.require_plain_tensorrt()
    _require_one_model(engines)
    first, labels = engines[0], engines[0].class_labels()
    plans = {engine.manifest.fingerprint.compute_capability: engine for engine in engines}
    plan_names = {
        capability: f"model-sm{capability.replace('.', '')}.plan" if engines[1:] else "model.plan"
        for capability in sorted(plans)
    }
    files: dict[str, Content] = {
        f"{_VERSION}/{name}": content
        for capability, plan_name in plan_names.items()
        for name, content in plans[capability].files(plan_name).items()
    }
    if labels:
        files[LABELS_FILE] = "\n".join(labels) + "\n"
    files["config.pbtxt"] = "\n".join(_config(first, plan_names)) + "\n"
    steps = [f"Serve it with a Triton that has TensorRT {first.manifest.fingerprint.tensorrt}."]
    if first.manifest.end_to_end:
        steps.append(_describe_frames(first, first.manifest.end_to_end))
    steps += [
        f"Send {name!r} {_describe_constant(first, values)}."
        for name, values in first.constants.items()
    ]
    steps += [
        f"Start Triton with LD_PRELOAD naming {_VERSION}/{plugin.file} by its full path."
        for plugin in first.manifest.plugins
    ]
    return ExportFolder(first.name, files, tuple(steps))


def _config(engine: ExportedEngine, plan_names: dict[str, str]) -> Iterator[str]:
    batch = _max_batch_size(engine)
    yield f"name: {quoted(engine.name)}"
    yield 'platform: "tensorrt_plan"'
    yield f"max_batch_size: {batch}"
    for tensor in engine.manifest.engine.tensors:
        yield f"{tensor.direction} {{"
        yield from (f"  {field}" for field in _tensor_fields(engine, tensor, batch))
        yield "}"
    if batch > 1:
        yield "dynamic_batching { }"
    if (core := engine.manifest.build.dla_core) is not None:
        yield "instance_group {"
        yield "  kind: KIND_GPU"
        yield f"  secondary_devices {{ kind: KIND_NVDLA device_id: {core} }}"
        yield "}"
    if len(plan_names) > 1:
        for capability, name in plan_names.items():
            yield f"cc_model_filenames {{ key: {quoted(capability)} value: {quoted(name)} }}"


def _max_batch_size(engine: ExportedEngine) -> int:
    """0 unless Triton may send any batch from 1 up; clients then send whole shapes."""
    file = engine.manifest.engine
    if not file.implicit_batch and any(t.shape[:1] != (-1,) for t in file.tensors):
        return 0
    smallest, largest = zip(*map(engine.batch_range, engine.inputs), strict=True)
    return int(min(largest)) if max(smallest) == 1 else 0


def _tensor_fields(engine: ExportedEngine, tensor: Tensor, batch: int) -> Iterator[str]:
    if tensor.dtype not in _DATA_TYPES or not (tensor.shape or batch):
        kind = tensor.dtype if tensor.shape else "a scalar"
        raise Blocked(
            f"The tensor {tensor.name!r} of {engine.name} is {kind}, which Triton cannot serve.",
            "Change that tensor in the model, and build it again.",
        )
    shape = engine.item_shape(tensor) if batch else tensor.shape
    yield f"name: {quoted(tensor.name)}"
    yield f"data_type: {_DATA_TYPES[tensor.dtype]}"
    yield f"dims: {list(shape or [1])}"
    if not shape:
        yield "reshape { }"
    if engine.head.is_classifier and tensor in engine.results and engine.class_labels():
        yield f'label_filename: "{LABELS_FILE}"'
    if values := engine.constants.get(tensor.name):
        yield f"# Send it {_describe_constant(engine, values)}."


def _describe_frames(engine: ExportedEngine, record: EndToEndRecord) -> str:
    (frames,) = engine.inputs
    size = f"{frames.shape[2]}x{frames.shape[1]}"
    fitted = (
        f"of {size}" if record.frame else f"resized to {size} ({record.preprocessing['resize']})"
    )
    return f"Send {frames.name!r} BGR frames {fitted}, from 0 to 255. `num_dets` rows are used."


def _describe_constant(engine: ExportedEngine, values: Sequence[float]) -> str:
    """Triton has no default for an input, so each client must send these."""
    numbers = ", ".join(f"{value:.9g}" for value in values)
    if len(values) == 1:
        return f"filled with {numbers}"
    is_resizable = any(-1 in engine.fixed_shape(tensor) for tensor in engine.inputs)
    size = ", or the like for another size of input" if is_resizable else ""
    return f"as [{numbers}] for each image{size}"


def _require_one_model(engines: Sequence[ExportedEngine]) -> None:
    name, shared = engines[0].name, _shared_traits(engines[0])
    remedy = "Export each to a repository of its own."
    for engine in engines[1:]:
        for trait, value in _shared_traits(engine).items():
            if value != shared[trait]:
                raise InputError(f"The engines named {name} differ in {trait}.", remedy)
    if len({e.manifest.fingerprint.compute_capability for e in engines}) < len(engines):
        raise InputError(f"Two engines named {name} have the same compute capability.", remedy)


def _shared_traits(engine: ExportedEngine) -> dict[str, Any]:
    """What all the plans of a model must share, since one server and one config load them."""
    manifest = engine.manifest
    return {
        "model files": {role: file.sha256 for role, file in manifest.model.files.items()},
        "TensorRT version": manifest.fingerprint.tensorrt,
        "tensors": set(manifest.engine.tensors),
        "batch size": _max_batch_size(engine),
        "preprocessing and NMS": manifest.end_to_end,
        "DLA core": manifest.build.dla_core,
        "plugin libraries": manifest.plugins,
    }
