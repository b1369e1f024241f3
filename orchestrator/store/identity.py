"""What a build is keyed by, and how two keys differ.

Changing what goes into an identity would rebuild every fleet. Defaults are left out, so that a
new option changes no existing key.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from orchestrator.data.files import DataSource
from orchestrator.data.plugin_libraries import delivered_name, library_role
from orchestrator.formats.base import Model
from orchestrator.formats.onnx.hashes import OnnxHashes
from orchestrator.options import OPTIONS, Options
from orchestrator.platforms.facts import Fingerprint
from orchestrator.store.digests import Digests
from orchestrator.store.manifest import Manifest
from orchestrator.strategies import strategy_for
from orchestrator.text import require_file
from orchestrator.values import digest_of

Identity = dict[str, dict[str, Any]]

_PARTS = ("files", "data", "model", "options")
_SPELLING = {"runner", "generation"}
"""Options that only name where a build runs, which the fingerprint already tells."""
_CHECKS_AND_LABELS = {"names", "samples", "labels", "max_drop", "tolerance"}
_SHOWN_AS = {"tensorrt": "TensorRT", "cuda": "CUDA", "cudnn": "cuDNN", "l4t": "L4T"}


def identify(
    model: Model, options: Options, fingerprint: Fingerprint, digests: Digests
) -> Identity:
    device = fingerprint.model_dump(mode="json", exclude_none=True)
    return _content(model, options, digests) | {"fingerprint": device}


def content_id(model: Model, options: Options, digests: Digests) -> str:
    """Hash a model and its options for any device, ignoring what is only spelling.

    That is an ONNX file's date stamp, and the options `runner` and `generation`.
    """
    content = _without(_content(model, options, digests), _SPELLING)
    if onnx := onnx_hashes(model, digests):
        content["files"]["onnx"] = onnx.undated
    return digest_of(content)


def network_id(model: Model, options: Options, digests: Digests) -> str:
    """As `content_id`, but also without class names, ONNX annotations and what the checks read."""
    content = _network(_content(model, options, digests))
    if onnx := onnx_hashes(model, digests):
        content["files"]["onnx"] = onnx.network
    return digest_of(content)


def has_same_network(manifest: Manifest, model: Model, options: Options, digests: Digests) -> bool:
    """Whether a build of any version, for any device, provably had this `network_id`."""
    if not all(isinstance(manifest.identity.get(part), dict) for part in _PARTS):
        return False
    old, new = map(_network, (manifest.identity, _content(model, options, digests)))
    if not (onnx := onnx_hashes(model, digests)):
        return old == new
    before = old["files"].get("onnx")
    return old == new | {"files": new["files"] | {"onnx": before}} and (
        before in (onnx.whole, onnx.undated) or _onnx_network(manifest, digests) == onnx.network
    )


def changed_inputs(old: Identity, new: Identity) -> set[str]:
    """The options and data in which two identities differ, such as `samples`."""
    return {
        name
        for part in ("data", "options")
        for name in {**old[part], **new[part]}
        if old[part].get(name) != new[part].get(name)
    }


def _onnx_network(manifest: Manifest, digests: Digests) -> str | None:
    """For a manifest that lacks it, this takes the file itself or an earlier hash of it."""
    if manifest.model.onnx_network or not (file := manifest.model.files.get("onnx")):
        return manifest.model.onnx_network
    with suppress(OSError, ValueError):
        if (path := Path(file.path)).is_file() and path.stat().st_size == file.size:
            digests.of_onnx(path)
    hashes = digests.known_onnx(file.sha256)
    return hashes.network if hashes else None


def file_digests(model: Model, digests: Digests) -> dict[str, str]:
    """The hashes of the bytes that the model was loaded from. Raises `InputChanged`."""
    return _hash_files(model, digests)[0]


def onnx_hashes(model: Model, digests: Digests) -> OnnxHashes | None:
    return _hash_files(model, digests)[1]


def data_sources(options: Options) -> dict[str, DataSource]:
    """The files other than the model's own that go into its key, by option or library."""
    sources = strategy_for(options).data_sources()
    for name, key in _keyed(options).items():
        if key == "content" and isinstance(path := getattr(options, name), Path):
            sources[name] = DataSource(path)
    # A library's name counts too, since applications load it by that name.
    for library in options.plugin_library:
        sources[library_role(delivered_name(library))] = DataSource(library)
    return sources


def data_digests(model: Model, options: Options, digests: Digests) -> dict[str, str]:
    """The hashes of `data_sources`, as they were when first asked for this model."""

    def compute() -> dict[str, str]:
        sources = data_sources(options)
        for name, source in sources.items():
            if name not in OPTIONS or OPTIONS[name].key == "content":
                require_file(source.path)
        return {name: source.digest(digests.of) for name, source in sources.items()}

    return model.files.once(repr(options), compute)


def _hash_files(model: Model, digests: Digests) -> tuple[dict[str, str], OnnxHashes | None]:
    files = model.files

    def compute() -> tuple[dict[str, str], OnnxHashes | None]:
        with files.unchanged():
            onnx = digests.of_onnx(files["onnx"]) if "onnx" in files else None
            return {role: digests.of(path) for role, path in files.items()}, onnx

    return files.once("files", compute)


def _keyed(options: Options) -> dict[str, str]:
    """How the key takes each option that does something."""
    unused = strategy_for(options).unused_options
    return {name: option.key for name, option in OPTIONS.items() if name not in unused}


def _network(identity: Identity) -> Identity:
    return _without(identity, _SPELLING | _CHECKS_AND_LABELS) | {"fingerprint": {}}


def _without(identity: Identity, names: set[str]) -> Identity:
    return identity | {
        part: {name: value for name, value in identity[part].items() if name not in names}
        for part in ("data", "options")
    }


def _content(model: Model, options: Options, digests: Digests) -> Identity:
    """An identity with an empty fingerprint."""
    by_value = {name for name, key in _keyed(options).items() if key == "value"}
    chosen = options.model_dump(mode="json", include=by_value, exclude_defaults=True)
    if options.preprocessing:  # Here a default counts, since it may override a preset.
        chosen["preprocessing"] = options.preprocessing.model_dump(mode="json", exclude_unset=True)
    identity = {
        "files": file_digests(model, digests),
        "data": data_digests(model, options, digests),
        "model": {"format": model.format, **model.settings},
        "options": {**chosen, "precision": options.precision},
        "fingerprint": {},
    }
    return dict(json.loads(json.dumps(identity)))  # As a manifest has it, with no tuples.


def differences(old: Identity, new: Identity) -> list[str]:
    """Describe each change, such as `weights changed` or `TensorRT 8.2.1 to 8.5.2`."""
    changes = []
    for part in new:
        before, after = old.get(part, {}), new[part]
        for name in {**before, **after}:
            if (was := before.get(name)) == (now := after.get(name)):
                continue
            # One with a space ends in a file's name.
            label = _SHOWN_AS.get(name, name if " " in name else name.replace("_", " "))
            if part in ("files", "data") or isinstance(was or now, dict):
                changes.append(f"{label} {'added' if not was else 'changed' if now else 'removed'}")
            else:
                changes.append(f"{label} {_shown(name, was)} to {_shown(name, now)}")
    return changes


def _shown(name: str, value: object) -> str:
    if isinstance(value, list):
        return ("x" if name == "frame" else ",").join(map(str, value)) or "none"
    return "unset" if value is None else str(value)
