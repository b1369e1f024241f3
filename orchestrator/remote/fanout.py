"""The one way to work on many hosts at once."""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import TypeVar

MAX_PARALLEL_HOSTS = 32

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_by_host(
    work: Callable[[Item], Result],
    items: Sequence[Item],
    host_of: Callable[[Item], Hashable],
    *,
    parallel: int = MAX_PARALLEL_HOSTS,
    finish: Callable[[Item], object] = lambda _: None,
) -> list[Result]:
    """Like `map`. Hosts run in parallel, and one host's items run one after another.

    `finish` is called for each host, with its first item, when its work ends. After an exception
    no further host is started, and the exception is raised once the others have ended.
    """
    by_host: dict[Hashable, list[int]] = {}
    for index, item in enumerate(items):
        by_host.setdefault(host_of(item), []).append(index)
    waiting = deque(by_host.values())
    results: dict[int, Result] = {}
    errors: list[BaseException] = []

    def run(indices: list[int]) -> None:
        try:
            for index in indices:
                results[index] = work(items[index])
        finally:
            finish(items[indices[0]])

    def worker() -> None:
        with suppress(IndexError):  # No host is left.
            while not errors:
                indices = waiting.popleft()
                try:
                    run(indices)
                except BaseException as error:
                    errors.append(error)

    # Daemons, unlike an executor's threads: Ctrl-C must not wait for a half-hour build.
    count = min(parallel, len(waiting))
    threads = [threading.Thread(target=worker, daemon=True) for _ in range(count)]
    try:
        if len(waiting) == 1:  # In the caller's thread, the work itself sees Ctrl-C.
            run(waiting.pop())
        else:
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
    finally:
        waiting.clear()
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(items))]
