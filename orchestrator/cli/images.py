"""`orchestrate images`: the Docker images that engines are built in."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from orchestrator.cli.common import command, subcommands
from orchestrator.cli.console import Console, table

if TYPE_CHECKING:
    from orchestrator.events import Reporter
    from orchestrator.images.recipe import Recipe
    from orchestrator.platforms.facts import Target

app = subcommands("List, render, build, send and remove builder images.")

Targets = Annotated[
    list[str] | None, typer.Option("--target", "-t", help="A host, group or board type; or local.")
]
Name = Annotated[
    str | None, typer.Argument(help="An image or generation; by default the target's own.")
]
Outcome = tuple[dict[str, Any], list[str]]
"""What was done on one target, for `--json` and as lines."""


@app.command("list")
@command
def list_(console: Console, targets: Targets = None) -> int:
    """List the images that can be built, or with --target those that a host holds.

    \b
    Examples:
      orchestrate images list
      orchestrate images list --target gate-1
    """
    from orchestrator.text import format_bytes

    if not targets:
        _list_catalogue(console)
        return 0
    from orchestrator.remote.runners.docker.image_cache import cached_images

    def held(target: Target, reporter: Reporter) -> Outcome:
        images = cached_images(console.connections.open(target.host))
        rows = [(i.tag, format_bytes(i.size), i.base, i.base_digest) for i in images]
        lines = table(("tag", "size", "base", "base digest"), rows) if rows else ["No images."]
        return {"images": [image.model_dump() for image in images]}, lines

    return _on_each(console, targets, held)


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
def build(console: Console, name: Name = None, targets: Targets = None) -> int:
    """Make an image on a target ahead of time. `orchestrate build` does so when it must.

    \b
    Examples:
      orchestrate images build --target gate-1
      orchestrate images build trt7 --target gpu-box
    """
    from orchestrator.remote.jobs.workdir import Workdir
    from orchestrator.remote.runners.docker.image_jobs import build_image

    def made(target: Target, reporter: Reporter) -> Outcome:
        workdir = Workdir(console.connections.open(target.host))
        image = build_image(_recipe(name, target), target.host.images, workdir, reporter)
        return {"image": image.model_dump()}, [f"{image.reference} is ready."]

    return _on_each(console, targets, made)


@app.command()
@command
def push(
    console: Console,
    targets: Annotated[
        list[str], typer.Option("--target", "-t", help="A host, group or board type.")
    ],
    name: Name = None,
) -> int:
    """Build an image with this machine's Docker, and send it to a target that has no internet.

    A Jetson's image needs an Arm machine, Docker Desktop, or qemu-user-static.

    \b
    Examples:
      orchestrate images push --target gate-1
    """
    from orchestrator.remote.jobs.workdir import Workdir
    from orchestrator.remote.runners.docker.image_cache import platform_of, send_image
    from orchestrator.remote.runners.docker.image_jobs import build_image, describe_image

    here = Workdir(console.connections.open(console.config.local_host))

    def pushed(target: Target, reporter: Reporter) -> Outcome:
        there = Workdir(console.connections.open(target.host))
        recipe = _recipe(name, target)
        if describe_image(there, recipe.tag):
            return {"tag": recipe.tag, "sent": False}, [f"{recipe.tag} is already there."]
        wanted = platform_of(there.transport)
        foreign = None if wanted == platform_of(here.transport) else wanted
        # The base and wheel are the target's, but it is this machine that fetches.
        build_image(recipe, here.host.images, here, reporter, foreign)
        free_mib = target.facts.docker.disk_free_mib if target.facts.docker else None
        send_image(recipe.tag, here.transport, there.transport, free_mib, reporter)
        return {"tag": recipe.tag, "sent": True}, [f"Sent {recipe.tag}."]

    return _on_each(console, targets, pushed)


@app.command()
@command
def prune(
    console: Console,
    targets: Targets = None,
    everything: Annotated[bool, typer.Option("--all", help="Remove current images too.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
) -> int:
    """Remove builder images that older releases or settings made. Those in use, and bases, stay.

    \b
    Examples:
      orchestrate images prune --target gate-1
      orchestrate images prune --all --dry-run
    """
    from orchestrator.images.catalogue import catalogue
    from orchestrator.images.recipe import recipe_for
    from orchestrator.remote.runners.docker.image_cache import prune_images

    def pruned(target: Target, reporter: Reporter) -> Outcome:
        # This machine also keeps the images that it pushes, so no row is ruled out by platform.
        current = () if everything else catalogue()
        keep = [recipe_for(image, target.host.images).tag for image in current]
        tags = prune_images(console.connections.open(target.host), keep, dry_run=dry_run)
        lines = [f"{'Would remove' if dry_run else 'Removed'} {tag}." for tag in tags]
        return {"removed": tags}, lines or ["Nothing to remove."]

    return _on_each(console, targets, pruned)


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
    from orchestrator.errors import Blocked
    from orchestrator.images.catalogue import find_image, images_for
    from orchestrator.images.recipe import recipe_for
    from orchestrator.options import Options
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
    console: Console, names: list[str] | None, work: Callable[[Target, Reporter], Outcome]
) -> int:
    """Show what `work` did on each target. One target's failure does not stop the others."""
    from orchestrator.config.load import LOCAL
    from orchestrator.errors import OrchestrateError
    from orchestrator.platforms.installations import docker_obstacle
    from orchestrator.remote.targets import UnavailableTarget, resolve_targets

    documents, lines, exit_code = [], [], 0
    for target in resolve_targets(
        names or [LOCAL], console.config, console.connections, reporter=console.reporter
    ):
        reporter = console.reporter.about(target.name)
        try:
            if isinstance(target, UnavailableTarget):
                raise target.error
            if obstacle := docker_obstacle(target, needs_gpu=False):
                raise obstacle
            document, said = work(target, reporter)
        except OrchestrateError as error:
            document, said = {"error": str(error)}, str(error).splitlines()
            exit_code = max(exit_code, error.exit_code)
        reporter.done()
        documents.append({"target": target.name, "error": None} | document)
        lines += [target.name, *(f"  {line}" for line in said)]
    console.show({"targets": documents}, lines)
    return exit_code
