"""A job's inputs and its result, each one artifact in the registry.

So a pod needs no client once it is submitted, and gives back its GPU as soon as it has pushed.
"""

import json
import re
import secrets
import time
import zipfile
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrate_oci.errors import Corrupt, RegistryError
from orchestrate_oci.repository import Artifact, Descriptor
from orchestrator import locations
from orchestrator.config.hosts import Host
from orchestrator.errors import Blocked, InputError
from orchestrator.events import Reporter
from orchestrator.files import scratch_folder
from orchestrator.registries import (
    download_bytes,
    download_file,
    open_repository,
    private_authorities,
    registry_errors,
)
from orchestrator.remote.jobs.job import Job
from orchestrator.remote.jobs.transfer import code_archive
from orchestrator.remote.jobs.workdir import MAX_LOG_BYTES, MAX_OUTPUT_FILES, stays_inside
from orchestrator.remote.kubernetes.job_spec import KEEP_UNCOLLECTED_SECONDS, MAX_JOB_SECONDS

KIND = "job"
MAX_CA_BYTES = 64 << 10
"""They travel in a variable, which Linux limits to 128 KiB."""
MAX_DELETED_AT_ONCE = 20
_TAG = re.compile(r"job-(\d+)-[0-9a-f]{8}-(?:in|out)")


def new_run() -> str:
    """A name for one attempt at a job. It starts with the time, by which old ones are found."""
    return f"{int(time.time())}-{secrets.token_hex(4)}"


@dataclass(frozen=True)
class PodResult:
    exit_code: int
    log: str
    outputs: Descriptor


class JobFiles:
    def __init__(self, host: Host) -> None:
        assert host.kubernetes
        if not host.kubernetes.registry:
            raise Blocked(
                f"{host.name} has no registry to write to, and its jobs travel through one.",
                "Set `registry` under [store]. If that is read-only, set another repository as "
                f"`registry` in [hosts.{host.name}.kubernetes].",
            )
        self._text, self._ca_bundle = host.kubernetes.registry, host.kubernetes.ca_bundle
        self._repository = open_repository(self._text, self._ca_bundle)
        self.address = self._repository.address

    def access(self) -> dict[str, Any]:
        """What a pod needs to reach the registry, but for its login."""
        certificates = private_authorities(self.address, self._ca_bundle)
        if len(certificates) > MAX_CA_BYTES:
            raise InputError(
                f"The certificates for {self.address.host} are too many to send to a pod.",
                "Give `ca_bundle` only the certificate of that registry's CA.",
            )
        return {"registry": self._text, "certificates": certificates}

    def require_push(self) -> None:
        with registry_errors(self.address):
            self._repository.require_push()

    def send(self, job: Job, run: str, reporter: Reporter) -> dict[str, Any]:
        """Push the job's folder, and return the order by which a pod runs it."""
        order = self.access() | {"command": job.command, "result": f"job-{run}-out"}
        reporter.stage("uploading")
        with _scratch() as scratch, registry_errors(self.address):
            (archive := scratch / "job.zip").write_bytes(code_archive())
            with zipfile.ZipFile(archive, "a", strict_timestamps=False) as folder:
                folder.writestr("job.json", json.dumps(job.spec.to_json()))
                for name, path in job.inputs.items():
                    folder.write(path, f"in/{name}")
            blob = self._repository.upload(archive, progress=reporter.progress)
            self._repository.put(f"job-{run}-in", Artifact(KIND, {archive.name: blob}, {}))
        # By digest, so the pod runs this very code whatever becomes of the tag.
        return order | {"inputs": blob._asdict()}

    def result(self, run: str) -> PodResult | None:
        with registry_errors(self.address):
            if not (artifact := self._repository.get(f"job-{run}-out", KIND)):
                return None
            try:
                log = download_bytes(self._repository, artifact.files["log"], MAX_LOG_BYTES)
                code, outputs = int(artifact.annotations["exit-code"]), artifact.files["out.zip"]
            except (KeyError, ValueError):
                raise Corrupt(f"job-{run}-out is not a job's result") from None
            return PodResult(code, log.decode(errors="replace"), outputs)

    def fetch(self, result: PodResult, destination: Path, reporter: Reporter) -> None:
        reporter.stage("downloading")
        with _scratch() as scratch, registry_errors(self.address):
            download_file(self._repository, result.outputs, path := scratch / "out.zip", reporter)
            try:
                with zipfile.ZipFile(path) as archive:
                    members = archive.infolist()
                    # Nothing is compressed, so nothing can grow to fill the disk.
                    is_small = sum(each.file_size for each in members) <= result.outputs.size
                    are_inside = all(stays_inside(each.filename) for each in members)
                    if not (is_small and are_inside and len(members) <= MAX_OUTPUT_FILES):
                        raise zipfile.BadZipFile
                    destination.mkdir(parents=True, exist_ok=True)
                    archive.extractall(destination)
            except zipfile.BadZipFile:
                raise Corrupt("a job's result is not a plain archive") from None

    def tidy(self, run: str) -> None:
        """Delete a run's inputs, and what no Job can still need, if the registry allows it.

        Its result stays, for any other client that was following the same Job.
        """
        oldest = time.time() - MAX_JOB_SECONDS - KEEP_UNCOLLECTED_SECONDS
        with suppress(RegistryError):
            self._repository.delete(f"job-{run}-in")
            runs = filter(None, map(_TAG.fullmatch, self._repository.tags()))
            for tag in [each[0] for each in runs if int(each[1]) < oldest][:MAX_DELETED_AT_ONCE]:
                self._repository.delete(tag)


def _scratch() -> AbstractContextManager[Path]:
    """On the store's disk, since /tmp may be small."""
    return scratch_folder(locations.home() / "scratch")
