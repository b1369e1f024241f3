"""The builder images on a host: listing them, sending or pushing one, and removing them."""

from collections.abc import Collection, Iterator
from typing import Any

from docker import APIClient
from docker.errors import APIError

from orchestrator.errors import Blocked, BuildFailed
from orchestrator.events import Reporter
from orchestrator.images.catalogue import REPOSITORY
from orchestrator.remote.jobs.failures import explain_message
from orchestrator.remote.runners.docker.api import GONE_OR_BUSY, SLOW_DEADLINE, ask_docker
from orchestrator.remote.runners.docker.image_jobs import BASE_DIGEST_LABEL, BASE_LABEL
from orchestrator.remote.runners.docker.launcher import JOB_LABEL
from orchestrator.remote.transports.base import Completed, Transport
from orchestrator.text import format_bytes, one_line
from orchestrator.values import Record

TRANSFER_DEADLINE = 900.0
"""Docker is silent while it packs or unpacks a layer of several gigabytes."""


class CachedImage(Record):
    tag: str
    size: int
    """In bytes, with its base."""
    base: str
    base_digest: str | None
    in_use: bool
    """Whether a running job uses it, or any container that is not a job's."""


def cached_images(transport: Transport) -> list[CachedImage]:
    return ask_docker(transport, _cached)


def prune_images(transport: Transport, keep: Collection[str], *, dry_run: bool) -> list[str]:
    """Remove our images that are neither in use nor in `keep`, and give their tags."""

    def prune(api: APIClient) -> list[str]:
        spare = [image.tag for image in _cached(api) if not image.in_use and image.tag not in keep]
        return [tag for tag in spare if dry_run or _remove(api, tag)]

    return ask_docker(transport, prune, SLOW_DEADLINE)


def platform_of(transport: Transport) -> str:
    return "{Os}/{Arch}".format_map(ask_docker(transport, lambda api: api.version()))


def send_image(
    tag: str, source: Transport, destination: Transport, free_mib: int | None, reporter: Reporter
) -> None:
    """Stream an image from one Docker to another, with no copy on the way."""
    name = destination.host.name
    size = next(image.size for image in cached_images(source) if image.tag == tag)
    if free_mib is not None and free_mib << 20 < 2 * size:
        raise Blocked(
            f"Docker on {name} needs {format_bytes(2 * size)} to unpack {tag}, "
            f"and has {format_bytes(free_mib << 20)} free.",
            "Free some room there, or build with --runner native, which needs no image.",
        )

    def archive(api: APIClient) -> Iterator[bytes]:
        sent = 0
        for chunk in api.get_image(tag):
            sent += len(chunk)
            reporter.progress(min(sent / size, 1))
            yield chunk

    reporter.stage(f"sending {format_bytes(size)}")
    done = ask_docker(
        source,
        lambda api: destination.run(
            ["docker", "load"], stdin=archive(api), deadline=TRANSFER_DEADLINE
        ),
        TRANSFER_DEADLINE,
    )
    if done.status:
        said = done.stderr.decode(errors="replace")
        raise explain_message(f"Docker on {name} could not load {tag}: {said}", "Push it again.")


def push_image(tag: str, reference: str, transport: Transport, reporter: Reporter) -> None:
    """Push an image under another name, with Docker's own client and so its logins."""
    reporter.stage("pushing")

    def docker(*arguments: str) -> Completed:
        return transport.run(["docker", *arguments], deadline=TRANSFER_DEADLINE)

    if not (done := docker("tag", tag, reference)).status:
        done = docker("push", reference)
        docker("rmi", reference)  # Or `images prune` would not free the image.
    if done.status:
        host = reference.partition("/")[0]
        raise BuildFailed(
            f"Docker could not push {reference}: {one_line(done.stderr.decode(errors='replace'))}",
            f"Run `docker login {host}`. Docker takes a private CA from "
            f"/etc/docker/certs.d/{host}/ca.crt, and plain HTTP only for `insecure-registries`.",
        )


def _cached(api: APIClient) -> list[CachedImage]:
    busy = {entry["ImageID"] for entry in api.containers(all=True) if not _is_ended_job(entry)}
    # An image that a user builds on ours inherits the label, so the name counts as well.
    images = [
        CachedImage(
            tag=tag,
            size=image["Size"],
            base=image["Labels"][BASE_LABEL],
            base_digest=image["Labels"].get(BASE_DIGEST_LABEL) or None,
            in_use=image["Id"] in busy,
        )
        for image in api.images(filters={"label": BASE_LABEL})
        for tag in image["RepoTags"] or ()
        if tag.startswith(f"{REPOSITORY}:")
    ]
    return sorted(images, key=lambda image: image.tag)


def _is_ended_job(container: dict[str, Any]) -> bool:
    return JOB_LABEL in (container["Labels"] or {}) and container["State"] == "exited"


def _remove(api: APIClient, tag: str) -> bool:
    """Remove an image without force, so Docker protects one that has just come into use."""
    try:
        for container in api.containers(all=True, filters={"ancestor": tag}):
            if _is_ended_job(container):
                api.remove_container(container["Id"], v=True)
        api.remove_image(tag)
    except APIError as error:
        if error.status_code not in GONE_OR_BUSY:
            raise
        return False
    return True
