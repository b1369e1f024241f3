"""A pod's program: fetch a job from the registry, run it, and push its result.

The order comes in POD_ORDER. With no `inputs` it is a probe, which prints the node's readings.
"""

import base64
import json
import os
import signal
import ssl
import subprocess
import sys
import time
import zipfile
from pathlib import Path
from typing import IO, Any, Dict, List, NoReturn

from builders.onboard import probe
from orchestrate_oci.address import parse_repository
from orchestrate_oci.credentials import login_in
from orchestrate_oci.errors import Denied, RegistryError, Unavailable
from orchestrate_oci.repository import Artifact, Descriptor, Repository

FOLDER = Path("job")
LOG = Path("log")
EVENT_MARK = b"::event::"
POLL_SECONDS = 0.05
MAX_LOG_BYTES = 1 << 20
PUSH_SECONDS = 300
"""How long a finished build waits for a registry that is down, with its GPU idle."""
TERMINATED = 143


def main() -> None:
    # As a container's first process it would otherwise ignore the signal.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(TERMINATED))
    order = json.loads(base64.b64decode(os.environ.pop("POD_ORDER")))
    login = os.environ.pop("POD_LOGIN", "")  # The builder has no use for it.
    try:
        if "gpu" in order:
            _require_gpu(order["gpu"])
        if "registry" in order:
            repository = _open(order, login)
            repository.require_push()  # Now, and not after half an hour's work.
        if "inputs" not in order:
            print("readings " + json.dumps(probe.readings(".")))
            return
        _fetch(repository, Descriptor(**order["inputs"]))
        code = _run(order["command"])
        _push(repository, order["result"], code)
    except RegistryError as error:
        _fail("login" if isinstance(error, Denied) else "registry", str(error))
    except OSError as error:
        _fail("disk", str(error))
    sys.exit(code)


def _fail(kind: str, message: str) -> NoReturn:
    with open("/dev/termination-log", "w") as stream:
        json.dump({"kind": kind, "message": message[:1000]}, stream)
    sys.exit(message)


def _require_gpu(expected: Dict[str, str]) -> None:
    """The engine will be stored under the fingerprint of that GPU."""
    found = probe.in_background(probe.cuda_device)()
    if "error" in found:
        _fail("no gpu", found["error"])
    if any(" ".join(found[key].split()) != value for key, value in expected.items()):
        _fail("gpu", "a {name} (compute capability {compute_capability})".format(**found))


def _open(order: Dict[str, Any], login: str) -> Repository:
    address, tls = parse_repository(order["registry"]), ssl.create_default_context()
    assert address
    if order["certificates"]:
        tls.load_verify_locations(cadata=order["certificates"])
    return Repository(address, lambda host: login_in(login.encode(), host, "its Secret"), tls)


def _announce(stage: str) -> None:
    _print(EVENT_MARK + json.dumps({"stage": stage}).encode() + b"\n")


def _print(lines: bytes) -> None:
    sys.stdout.buffer.write(lines)
    sys.stdout.buffer.flush()


def _fetch(repository: Repository, inputs: Descriptor) -> None:
    _announce("fetching the inputs")
    with open("job.zip", "w+b") as stream:
        repository.download(inputs, stream)
        with zipfile.ZipFile(stream) as archive:
            archive.extractall(str(FOLDER))
    os.unlink("job.zip")
    (FOLDER / "out").mkdir()


def _run(command: List[str]) -> int:
    """Run the job's command, and copy its log and events into the pod's log as they come."""
    argv = [sys.executable if word == "{python}" else word for word in command]
    with LOG.open("ab") as output, LOG.open("rb") as log:
        process = subprocess.Popen(
            argv,
            cwd=str(FOLDER),
            env=dict(os.environ, PYTHONUNBUFFERED="1"),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
        with (FOLDER / "events.jsonl").open("a+b") as events:
            events.seek(0)
            code = None
            while code is None:
                time.sleep(POLL_SECONDS)
                code = process.poll()
                _copy_whole_lines(events, EVENT_MARK)
                _copy_whole_lines(log, b"")
    return code if code >= 0 else 128 - code


def _copy_whole_lines(source: IO[bytes], mark: bytes) -> None:
    for line in iter(source.readline, b""):
        if not line.endswith(b"\n"):
            source.seek(-len(line), os.SEEK_CUR)
            return
        _print(mark + line)


def _push(repository: Repository, tag: str, code: int) -> None:
    _announce("pushing the result")
    out, archive = FOLDER / "out", Path("out.zip")
    with zipfile.ZipFile(str(archive), "w") as outputs:
        for path in sorted(out.rglob("*")):
            if path.is_file() and not path.is_symlink():
                outputs.write(str(path), str(path.relative_to(out)))
                path.unlink()
    with LOG.open("rb") as stream:
        stream.seek(max(0, LOG.stat().st_size - MAX_LOG_BYTES))
        log = stream.read() or b"\n"  # Some registries refuse an empty blob.
    give_up = time.monotonic() + PUSH_SECONDS
    while True:
        try:
            files = {archive.name: repository.upload(archive), "log": repository.upload(log)}
            repository.put(tag, Artifact("job", files, {"exit-code": str(code)}))
            return
        except Unavailable:
            if time.monotonic() > give_up:
                raise
