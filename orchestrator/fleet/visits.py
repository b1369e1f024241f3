"""Working on many hosts at once, with only that many connections open."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from orchestrator.building.context import Context
from orchestrator.config.hosts import Host
from orchestrator.errors import OrchestrateError

Item = TypeVar("Item")
Result = TypeVar("Result")


def visit(
    items: Sequence[Item],
    host_of: Callable[[Item], Host],
    work: Callable[[Item], Result],
    context: Context,
) -> list[Result]:
    """The results in the order of `items`. Those of one host are worked on one after another."""
    by_host: dict[str, list[int]] = {}
    for index, item in enumerate(items):
        by_host.setdefault(host_of(item).name, []).append(index)

    def call_on(indices: list[int]) -> dict[int, Result]:
        try:
            return {index: work(items[index]) for index in indices}
        finally:
            with suppress(OrchestrateError):  # `work` has met the same bad address.
                context.connections.open(host_of(items[indices[0]])).close()

    results: dict[int, Result] = {}
    pool = ThreadPoolExecutor(context.config.fleet.parallel)
    try:
        for finished in pool.map(call_on, by_host.values()):
            results |= finished
    finally:
        # Ctrl-C must not wait: closing the connections ends what is under way.
        pool.shutdown(wait=False, cancel_futures=True)
    return [results[index] for index in range(len(items))]
