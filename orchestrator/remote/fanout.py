"""Work that runs in parallel across lanes, and in order within each."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

MAX_PARALLEL_LANES = 16

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_by_host(
    items: Sequence[Item], lane_of: Callable[[Item], Hashable], work: Callable[[Item], Result]
) -> list[Result]:
    """The results, in the order of `items`.

    The threads are daemons, unlike an executor's: Ctrl-C must not wait for a half-hour build.
    """
    lanes: dict[Hashable, list[int]] = {}
    for index, item in enumerate(items):
        lanes.setdefault(lane_of(item), []).append(index)
    if len(lanes) < 2:
        return [work(item) for item in items]

    results: dict[int, Result] = {}
    errors: list[Exception] = []
    turns = threading.Semaphore(MAX_PARALLEL_LANES)

    def run(indices: list[int]) -> None:
        with turns:
            try:
                for index in indices:
                    results[index] = work(items[index])
            except Exception as error:
                errors.append(error)

    threads = [threading.Thread(target=run, args=[lane], daemon=True) for lane in lanes.values()]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(items))]
