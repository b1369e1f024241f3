"""What a build is keyed by, and how two keys differ.

Changing what goes into an identity would rebuild every fleet. Defaults are left out, so that a
new option changes no existing key.
"""

import json
from collections.abc import Iterator
from typing import Any

from orchestrator.formats.base import Model
from orchestrator.options import PATH_OPTIONS, Options
from orchestrator.platforms.facts import Fingerprint
from orchestrator.quantisation.inputs import input_digests
from orchestrator.store.digests import Digests
from orchestrator.text import require_file

Identity = dict[str, dict[str, Any]]

# Files count by content and shapes as the model settles them. Where UFF is made does not count.
_NOT_AS_WRITTEN = {*PATH_OPTIONS, "size", "batch", "shape", "via"}
_UNUSED_WITHOUT_INT8 = {"calib": None, "labels": None, "max_drop": Options().max_drop}
_SHOWN_AS = {"tensorrt": "TensorRT", "cuda": "CUDA", "cudnn": "cuDNN", "l4t": "L4T"}


def identify(
    model: Model, options: Options, fingerprint: Fingerprint, digests: Digests
) -> Identity:
    if options.precision != "int8":
        options = options.model_copy(update=_UNUSED_WITHOUT_INT8)
    chosen = options.model_dump(mode="json", exclude=_NOT_AS_WRITTEN, exclude_defaults=True)
    if options.preprocessing:  # Here a default counts, since it may override a preset.
        chosen["preprocessing"] = options.preprocessing.model_dump(mode="json", exclude_unset=True)
    data = input_digests(options, digests.of)
    if options.names:
        require_file(options.names)
        data["names"] = digests.of(options.names)
    identity = {
        "files": {role: digests.of(path) for role, path in model.files.items()},
        "data": data,
        "model": {"format": model.format, **model.settings},
        "options": {**chosen, "precision": options.precision},
        "fingerprint": fingerprint.model_dump(exclude_none=True),
    }
    return dict(json.loads(json.dumps(identity)))  # As a manifest has it, with no tuples.


def differences(old: Identity, new: Identity) -> list[str]:
    """In words, such as `weights changed` or `TensorRT 8.2.1 to 8.5.2`."""
    return list(_differences(old, new))


def _differences(old: Identity, new: Identity) -> Iterator[str]:
    for part in new:
        before, after = old.get(part, {}), new[part]
        for name in {**before, **after}:
            if (was := before.get(name)) == (now := after.get(name)):
                continue
            label = _SHOWN_AS.get(name, name.replace("_", " "))
            if part in ("files", "data") or isinstance(was or now, dict):
                yield f"{label} {'added' if not was else 'changed' if now else 'removed'}"
            else:
                yield f"{label} {_shown(was)} to {_shown(now)}"


def _shown(value: object) -> str:
    if isinstance(value, list):
        return ",".join(map(str, value)) or "none"
    return "unset" if value is None else str(value)
