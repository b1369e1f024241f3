from concurrent.futures import ThreadPoolExecutor

from tests.builders.jobs import Job, classifier
from tests.support.jobs import eventually


def test_usable_caches_are_merged_and_the_rest_draw_warnings(tmp_path):
    job = Job(tmp_path, "8.5.2.2")

    def build(batch, *caches):
        job.use(classifier(batch))
        result = job.succeed(timing_caches=list(caches))
        return result["warnings"], (job.out / "timing.cache").read_bytes()

    one, two = (job.add(f"batch-{batch}", build(batch)[1]) for batch in (1, 2))
    assert job.last_build()["kernels_timed"] > 0
    foreign = job.add("foreign", (job.folder / one).read_bytes().replace(b'"7.2"', b'"8.7"'))
    late = job.add("late", (job.folder / foreign).read_bytes())

    warnings, merged = build(2, job.add("damaged", b"\xff\0"), foreign, one, late, two)

    assert job.last_build()["kernels_timed"] == 0
    left_out = [warning.split()[3] for warning in warnings if "was left out" in warning]
    assert left_out == ["damaged", "foreign", "late"]
    build(1, job.add("merged", merged))
    assert job.last_build()["kernels_timed"] == 0


def test_a_bad_cache_is_not_blamed_for_a_failed_build(tmp_path):
    job = Job(tmp_path, "10.3.0", build_error="out of memory")
    message = job.fail("building", timing_caches=[job.add("damaged", b"junk")])
    assert message == "TensorRT 10.3.0 could not build the engine.\nout of memory"
    assert (job.out / "timing.cache").exists()


def kept_by(tmp_path, count):
    """Jobs of one machine, each for a network with kernels of its own."""
    jobs = [Job(tmp_path / f"job-{number}", "8.5.2.2") for number in range(count)]
    for batch, job in enumerate(jobs, 1):
        job.use(classifier(batch))
        job.env["ORCHESTRATE_CACHE"] = str(tmp_path / "cache")
    return jobs, tmp_path / "cache" / "timing" / "device"


def test_builds_that_finish_together_lose_no_timings(tmp_path):
    jobs, kept = kept_by(tmp_path, 3)
    jobs[0].succeed(fingerprint="device")
    hold = tmp_path / "hold"
    hold.touch()
    with ThreadPoolExecutor() as pool:
        for job in jobs[1:]:
            job.double.set(hold=hold)
        builds = [pool.submit(job.succeed, fingerprint="device") for job in jobs[1:]]
        eventually(lambda: all(job.double.builds() for job in jobs[1:]))
        hold.unlink()
    assert [len(build.result()["timing_caches"]) for build in builds] == [1, 1]
    assert len(list(kept.iterdir())) == 2

    for job in jobs:
        job.succeed(fingerprint="device")
        assert job.last_build()["kernels_timed"] == 0
    assert len(list(kept.iterdir())) == 1


def test_a_kept_cache_that_is_damaged_never_reaches_tensorrt(tmp_path):
    [job], kept = kept_by(tmp_path, 1)
    job.succeed(fingerprint="device")
    [cache] = kept.iterdir()
    cache.write_bytes(cache.read_bytes()[:-5])
    result = job.succeed(fingerprint="device")
    assert (result["timing_caches"], result["warnings"]) == ([], [])
    assert job.succeed(fingerprint="another")["timing_caches"] == []
