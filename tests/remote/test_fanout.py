import threading

import pytest

from orchestrator.remote.fanout import map_by_host

SECONDS = 30


def host_of(item):
    """Item "a2" is the second of host "a"."""
    return item[0]


def test_results_follow_the_items_even_if_the_first_host_ends_last():
    b_has_ended = threading.Event()

    def work(item):
        assert item != "a1" or b_has_ended.wait(SECONDS)
        return item.upper()

    items = ["a1", "b1", "a2", "b2"]
    results = map_by_host(work, items, host_of, finish=lambda _: b_has_ended.set())
    assert results == ["A1", "B1", "A2", "B2"]


def test_no_items_give_no_results():
    assert map_by_host(pytest.fail, [], host_of, finish=pytest.fail) == []


def test_hosts_run_together_and_each_runs_its_items_in_sequence_and_then_finishes():
    both_hosts, journal = threading.Barrier(2, timeout=SECONDS), []

    def work(item):
        journal.append(f"{item} starts")
        both_hosts.wait()
        journal.append(f"{item} ends")

    def finish(item):
        journal.append(f"{item} finishes")

    map_by_host(work, ["a1", "a2", "b1", "b2"], host_of, finish=finish)
    for host in "ab":
        own = [line[1:] for line in journal if host_of(line) == host]
        assert own == ["1 starts", "1 ends", "2 starts", "2 ends", "1 finishes"]


@pytest.mark.parametrize("parallel", [1, 2, 3])
def test_as_many_hosts_run_at_once_as_parallel_allows(parallel):
    full_batch, threads = threading.Barrier(parallel, timeout=SECONDS), set()

    def work(item):
        threads.add(threading.current_thread())
        full_batch.wait()

    map_by_host(work, "abcdef", host_of, parallel=parallel)
    assert len(threads) == parallel


@pytest.mark.parametrize("items", [["a1", "a2"], ["a1", "a2", "b1"]], ids=["one host", "two"])
@pytest.mark.parametrize("kind", [ValueError, IndexError, KeyboardInterrupt])
def test_an_exception_stops_its_host_and_further_hosts_and_is_raised(items, kind):
    started, finished = [], []

    def work(item):
        started.append(item)
        raise kind(item)

    with pytest.raises(kind, match="a1"):
        map_by_host(work, items, host_of, parallel=1, finish=finished.append)
    assert started == finished == ["a1"]


def test_a_host_that_has_started_ends_its_work_before_an_exception_is_raised():
    both_hosts, threads, ended = threading.Barrier(2, timeout=SECONDS), {}, []

    def work(item):
        threads[item] = threading.current_thread()
        if item in ("a1", "b1"):
            both_hosts.wait()
        if item == "a1":
            raise ValueError(item)
        threads["a1"].join(SECONDS)
        ended.append(item)

    with pytest.raises(ValueError, match="a1"):
        map_by_host(work, ["a1", "b1", "b2", "c1"], host_of, parallel=2)
    assert ended == ["b1", "b2"]
