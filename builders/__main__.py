"""Do the job in the working folder."""

import faulthandler
import json
import os
import sys
import traceback
from pathlib import Path

from builders.errors import JobError
from builders.report import Report
from orchestrate_runtime.errors import EngineError


def do_job(report: Report) -> None:
    with report.stage("starting"):
        spec = json.loads(Path("job.json").read_text(encoding="utf-8"))
        task = spec["task"]
        if task not in ("build", "run", "uff"):
            raise JobError(f"There is no task called {task!r}.")
    # Imported late, so that a missing numpy or TensorFlow is reported like any other failure.
    if task == "uff":
        with report.stage("converting"):
            from builders.uff import convert

            convert(spec)
    else:
        from builders import tasks

        tasks.run(spec, report)


def main() -> int:
    faulthandler.enable()
    report = Report()
    try:
        do_job(report)
    except (JobError, EngineError) as error:
        report.fail(str(error))
    except Exception as error:
        traceback.print_exc()
        report.fail(f"{type(error).__name__}: {error}")
    report.save()
    return 1 if report.result["error"] else 0


if __name__ == "__main__":
    status = main()
    sys.stdout.flush()
    sys.stderr.flush()
    # Python's shutdown frees TensorRT and CUDA objects in no set order, which can crash a
    # process whose work is done.
    os._exit(status)
