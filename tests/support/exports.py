"""Engines to export. Exporting never looks inside a plan, so each is a few bytes and a manifest."""

import hashlib

from orchestrator import export_engines
from orchestrator.store.manifest import Manifest, manifest_path
from orchestrator.values import digest_of

PICTURE = {"image": (1, 3, 64, 96)}
DETECTIONS = {"detections": (1, 700, 1, 1)}
CLASSIFIER = {"outputs": {"prob": (1, 3)}, "layout": "classes", "classes": None}
DETR = {
    "inputs": PICTURE | {"orig_target_sizes": (1, 2)},
    "outputs": {"labels": (1, 300), "boxes": (1, 300, 4), "scores": (1, 300)},
    "dtypes": {"orig_target_sizes": "int64", "labels": "int64"},
    "layout": "detr_decoded",
    "constants": {"orig_target_sizes": [96, 64]},
}


def write_engine(
    path,
    *,
    inputs=PICTURE,
    outputs=DETECTIONS,
    dtypes=None,
    implicit_batch=None,
    plugins=None,
    capability="7.2",
    tensorrt="8.5.2",
    build=None,
    checks=None,
    **model,
):
    """A darknet detector of three classes, unless told otherwise. `plugins` maps names to bytes."""

    def deliver(name, content):
        path.with_name(name).write_bytes(content)
        return {"file": name, "sha256": hashlib.sha256(content).hexdigest(), "size": len(content)}

    path.parent.mkdir(parents=True, exist_ok=True)
    key = digest_of(repr([inputs, outputs, capability, tensorrt, build, model]))
    tensors = [
        {
            "name": name,
            "direction": way,
            "dtype": (dtypes or {}).get(name, "float32"),
            "shape": shape,
        }
        for way, shapes in (("input", inputs), ("output", outputs))
        for name, shape in shapes.items()
    ]
    origin = {
        "name": path.stem,
        "format": "onnx",
        "source": "m",
        "folders": [],
        "files": {},
        "settings": {},
    }
    how = {
        "runner": "native",
        "generation": "trt8",
        "route": "onnx",
        "workspace_mib": 1,
        "recipe": {},
    }
    manifest = Manifest(
        key=key,
        identity={},
        created="2025-01-01T00:00:00Z",
        model=origin
        | {"preprocessing": {"scale": 1 / 255}, "layout": "darknet", "classes": 3}
        | model,
        options={},
        command={"argv": [], "folder": "."},
        target={"name": "gate", "host": "gate", "facts": {}},
        fingerprint={"device": "p3668", "compute_capability": capability, "tensorrt": tensorrt},
        build=how | {"tensorrt": tensorrt, "precision": "fp16"} | (build or {}),
        engine=dict(
            deliver(path.name, key.encode()), tensors=tensors, implicit_batch=implicit_batch
        ),
        plugins=[deliver(name, content) for name, content in (plugins or {}).items()],
        checks=checks or {},
    )
    manifest_path(path).write_text(manifest.to_json())
    return path


def export_one(folder, kind, names=None, file="net.trt", **engine):
    """Write an engine, export it to `folder`/out, and return the result."""
    path = write_engine(folder / "engines" / file, **engine)
    if names is not None:
        (folder / "names").write_bytes(names.encode())
    (result,) = export_engines(
        path, kind, folder / "out", names=None if names is None else folder / "names"
    )
    return result


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
