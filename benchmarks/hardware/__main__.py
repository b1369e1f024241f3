"""Run every test and benchmark that needs a GPU on one target, and write a report to share.

    python -m benchmarks.hardware --target xavier-nx
    python -m benchmarks.hardware shapes-fp16 shapes-int8

Cold builds take minutes each, and far longer on a Jetson. Each result is printed as it comes,
and the report is rewritten after each, so stopping early loses nothing.
"""

import argparse
import json
import sys
import time
from pathlib import Path

from benchmarks.hardware.bench import Bench, NotRun, Wrong
from benchmarks.hardware.cases import CASES
from orchestrator import __version__


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", help=f"by default all of: {', '.join(CASES)}")
    parser.add_argument("--target", default="local", help="one host, as `orchestrate` names it")
    parser.add_argument("--config", type=Path, help="the orchestrate.toml that knows the target")
    parser.add_argument("--tactic-sources", help="passed to every build")
    parser.add_argument("--peer", help="a built checkout of tensorrt_demos on the target, to race")
    parser.add_argument("--work", type=Path, default=Path("build/hardware"), help="for the files")
    parser.add_argument("--report", type=Path, default=Path("build/hardware-report.json"))
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    bench = Bench(
        arguments.target,
        arguments.config,
        arguments.tactic_sources,
        arguments.work.absolute(),
        arguments.peer,
    )
    results = {}
    for name in arguments.cases or CASES:
        started = time.monotonic()
        try:
            result = {"status": "passed", **CASES[name](bench)}
        except NotRun as reason:
            result = {"status": "not_run", "reason": str(reason)}
        except Wrong as reason:
            result = {"status": "failed", "reason": str(reason)}
        results[name] = result | {"seconds": round(time.monotonic() - started, 1)}
        print(f"{name}: {json.dumps(results[name])}", flush=True)
        report = {"orchestrate": __version__, "device": bench.fingerprint, "results": results}
        arguments.report.parent.mkdir(parents=True, exist_ok=True)
        arguments.report.write_text(bench.anonymous(json.dumps(report, indent=2)) + "\n")
    print(f"The report is in {arguments.report}.")
    return int(any(result["status"] == "failed" for result in results.values()))


sys.exit(main())
