"""`orchestrate images`: the Docker images that engines are built in."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from orchestrator.cli import flags
from orchestrator.cli.common import command, subcommands
from orchestrator.cli.console import Console, table
from orchestrator.errors import Blocked, InputError, OrchestrateError
from orchestrator.events import Reporter
from orchestrator.options import Options
from orchestrator.text import format_bytes

if TYPE_CHECKING:
    from orchestrator.config.hosts import Host
    from orchestrator.images.recipe import Recipe
    from orchestrator.platforms.facts import Target
    from orchestrator.remote.jobs.workdir import Workdir

app = subcommands("List, render, build, send and remove builder images.")

Name = Annotated[
    str | None, typer.Argument(help="An image or generation; by default the target's own.")
]
TargetOutput = tuple[dict[str, Any], list[str]]
"""One target's result, as JSON and as lines of text."""


@app.command("list")
@command
def list_(console: Console, targets: flags.Targets = None) -> int:
    """List the images that can be built, or with --target those that a host has.

    \b
    Examples:
      orchestrate images list
      orchestrate images list --target gate-1
    """
    if not targets:
        _list_catalogue(console)
        return 0
    from orchestrator.remote.runners.docker.image_cache import cached_images

    def list_on(target: Target, reporter: Reporter) -> TargetOutput:
        images = cached_images(console.connections.open(target.host))
        rows = [(i.tag, format_bytes(i.size), i.base, i.base_digest) for i in images]
        lines = table(("tag", "size", "base", "base digest"), rows) if rows else ["No images."]
        return {"images": [image.model_dump() for image in images]}, lines

    return _on_each(console, targets, list_on)


@app.command()
@command
def render(
    console: Console, name: Annotated[str, typer.Argument(help="An image or a generation.")]
) -> None:
    """Print an image's Dockerfile, with the [images] settings of orchestrate.toml.

    \b
    Examples:
      orchestrate images render trt8
      orchestrate images render jetpack4.6.1 > Dockerfile
    """
    from orchestrator.images import dockerfile
    from orchestrator.images.catalogue import find_image
    from orchestrator.images.recipe import recipe_for

    recipe = recipe_for(find_image(name), console.config.images)
    text = dockerfile.render(recipe, console.config.images)
    document = {"name": recipe.image.name, "tag": recipe.tag, "dockerfile": text}
    console.show(document, text.splitlines())


@app.command()
@command
def build(console: Console, name: Name = None, targets: flags.Targets = None) -> int:
    """Build an image on a target ahead of time. `orchestrate build` does so when needed.

    \b
    Examples:
      orchestrate images build --target gate-1
      orchestrate images build trt7 --target gpu-box
    """
    from orchestrator.remote.runners.docker.image_jobs import build_image

    def build_on(target: Target, reporter: Reporter) -> TargetOutput:
        workdir = console.workdir(target.host)
        image = build_image(_recipe(name, target), target.host.images, workdir, reporter)
        return {"image": image.model_dump()}, [f"{image.reference} is ready."]

    return _on_each(console, targets, build_on)


@app.command()
@command
def push(
    console: Console,
    targets: flags.Targets = None,
    name: Name = None,
    registry: Annotated[
        str | None, typer.Option(metavar="REPOSITORY", help="Push it there, for Kubernetes.")
    ] = None,
) -> int:
    """Build an image with this machine's Docker, and send it to a target or a registry.

    A target may then have no internet. For a Kubernetes pool, it goes to the pool's registry.
    A Jetson's image needs an Arm machine, Docker Desktop, or qemu-user-static.

    \b
    Examples:
      orchestrate images push --target gate-1
      orchestrate images push trt10 --registry registry.example.com/vision/engines
    """
    from orchestrator.remote.runners.docker.image_cache import platform_of, send_image
    from orchestrator.remote.runners.docker.image_jobs import describe_image
    from orchestrator.remote.targets import hosts_named

    if bool(targets) == bool(registry):
        raise InputError("It is not clear where to push.", "Give either --target or --registry.")
    hosts = hosts_named(targets or [], console.config)
    if registry or any(host.kubernetes for host in hosts):
        return _push_to_registries(console, name, registry, hosts)
    here = console.workdir(console.config.local_host)

    def push_to(target: Target, reporter: Reporter) -> TargetOutput:
        there = console.workdir(target.host)
        recipe = _recipe(name, target)
        if describe_image(there, recipe.tag):
            return {"tag": recipe.tag, "sent": False}, [f"{recipe.tag} is already there."]
        _build_here(recipe, platform_of(there.transport), here, reporter)
        free_mib = target.facts.docker.disk_free_mib if target.facts.docker else None
        send_image(recipe.tag, here.transport, there.transport, free_mib, reporter)
        return {"tag": recipe.tag, "sent": True}, [f"Sent {recipe.tag}."]

    return _on_each(console, targets, push_to)


@app.command()
@command
def prune(
    console: Console,
    targets: flags.Targets = None,
    everything: Annotated[bool, typer.Option("--all", help="Remove current images too.")] = False,
    dry_run: flags.DryRun = False,
) -> int:
    """Remove builder images that older versions or settings made. Those in use, and bases, stay.

    \b
    Examples:
      orchestrate images prune --target gate-1
      orchestrate images prune --all --dry-run
    """
    from orchestrator.images.catalogue import catalogue
    from orchestrator.images.recipe import recipe_for
    from orchestrator.remote.runners.docker.image_cache import prune_images

    def prune_on(target: Target, reporter: Reporter) -> TargetOutput:
        # This machine also keeps the images that it pushes, so every platform's are kept.
        current = () if everything else catalogue()
        keep = [recipe_for(image, target.host.images).tag for image in current]
        tags = prune_images(console.connections.open(target.host), keep, dry_run=dry_run)
        lines = [f"{'Would remove' if dry_run else 'Removed'} {tag}." for tag in tags]
        return {"removed": tags}, lines or ["Nothing to remove."]

    return _on_each(console, targets, prune_on)


def _push_to_registries(
    console: Console, name: str | None, registry: str | None, pools: list[Host]
) -> int:
    """To `registry`, or else to that of each pool. One with no image cannot be probed."""
    from orchestrator.config.load import LOCAL
    from orchestrator.config.store import checked_repository
    from orchestrator.images.catalogue import find_image
    from orchestrator.images.recipe import recipe_for, tag_in_registry
    from orchestrator.remote.kubernetes.images import declared_image, image_registry
    from orchestrator.remote.runners.docker.image_cache import push_image

    def recipe_of(host: Host) -> Recipe:
        if not (image := find_image(name) if name else host.kubernetes and declared_image(host)):
            raise InputError(
                "Which image is to be pushed?", "Name one from `orchestrate images list`."
            )
        return recipe_for(image, host.images)

    if not all(host.kubernetes for host in pools):
        raise InputError("The targets are both machines and pools.", "Push to each kind in turn.")
    local = console.config.local_host
    places = [(image_registry(host), recipe_of(host)) for host in pools]
    if registry:
        places = [(registry, recipe_of(local.model_copy(update={"images": console.config.images})))]
    references = {
        f"{checked_repository(text, '--registry')}:{tag_in_registry(recipe.tag)}": recipe
        for text, recipe in places
    }

    def push_from(target: Target, reporter: Reporter) -> TargetOutput:
        here = console.workdir(local)
        for reference, recipe in references.items():
            platform = "linux/amd64" if recipe.image.architecture == "x86_64" else "linux/arm64"
            _build_here(recipe, platform, here, reporter)
            push_image(recipe.tag, reference, here.transport, reporter)
        return {"pushed": list(references)}, [f"Pushed {each}." for each in references]

    return _on_each(console, [LOCAL], push_from)


def _build_here(recipe: Recipe, platform: str, here: Workdir, reporter: Reporter) -> None:
    from orchestrator.remote.runners.docker.image_cache import platform_of
    from orchestrator.remote.runners.docker.image_jobs import build_image

    foreign = None if platform == platform_of(here.transport) else platform
    # The recipe has the target's base and wheel, but the network settings are this machine's.
    build_image(recipe, here.host.images, here, reporter, foreign)


def _list_catalogue(console: Console) -> None:
    from orchestrator.images.catalogue import catalogue
    from orchestrator.images.recipe import recipe_for

    recipes = [recipe_for(image, console.config.images) for image in catalogue()]
    images = [
        {
            "name": recipe.image.name,
            "architecture": recipe.image.architecture,
            "tensorrt": recipe.image.tensorrt,
            "python": recipe.image.python,
            "base": recipe.base,
            "tag": recipe.tag,
        }
        for recipe in recipes
    ]
    headings = ("name", "architecture", "tensorrt", "python", "base")
    rows = [[image[heading] or "the board's" for heading in headings] for image in images]
    console.show({"images": images}, table(headings, rows))


def _recipe(name: str | None, target: Target) -> Recipe:
    from orchestrator.images.catalogue import find_image, images_for
    from orchestrator.images.recipe import recipe_for
    from orchestrator.platforms.environment import choose_environment

    name = name or choose_environment(target, Options(runner="docker"), "trt8").recipe["image"]
    image = find_image(name)
    if image not in images_for(target.facts.architecture, target.facts.l4t):
        raise Blocked(
            f"The image {image.name} is not for {target.name}.",
            "Leave out the name to get the one that is.",
        )
    return recipe_for(image, target.host.images)


def _on_each(
    console: Console, names: list[str] | None, work: Callable[[Target, Reporter], TargetOutput]
) -> int:
    """Show what `work` did on each target. One target's failure does not stop the others."""
    from orchestrator.config.load import LOCAL
    from orchestrator.platforms.installations import docker_obstacle
    from orchestrator.remote.targets import UnavailableTarget

    documents, lines, exit_code = [], [], 0
    for target in console.resolve_targets(names or [LOCAL]):
        reporter = console.reporter.about(target.name)
        try:
            if isinstance(target, UnavailableTarget):
                raise target.error
            if obstacle := docker_obstacle(target, needs_gpu=False):
                raise obstacle
            document, output = work(target, reporter)
        except OrchestrateError as error:
            document, output = {"error": str(error)}, str(error).splitlines()
            exit_code = max(exit_code, error.exit_code)
        reporter.done()
        documents.append({"target": target.name, "error": None} | document)
        lines += [target.name, *(f"  {line}" for line in output)]
    console.show({"targets": documents}, lines)
    return exit_code
