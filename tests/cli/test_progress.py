import os
import pty
import subprocess
import sys
import threading

import pytest

from orchestrator.cli.progress import LogView
from orchestrator.events import Reporter
from tests.support.cli import orchestrate
from tests.support.shapes import SHAPES_CFG


def test_a_log_gets_stages_a_heartbeat_and_no_control_characters(capsys, monkeypatch):
    view, beaten = LogView(interval=0.01), threading.Event()
    tick = view._tick
    reporter = Reporter(view.handle, "model")
    reporter.stage("building")
    reporter.progress(0.4)
    monkeypatch.setattr(view, "_tick", lambda: (tick(), beaten.set()))
    reporter.warn("\x1b[2Jclear")
    reporter.log("only with --verbose")
    assert beaten.wait(30)
    view.close()
    log = capsys.readouterr().err
    assert "] model: building\n" in log
    assert "model: still building 40% (" in log
    assert "warning: ?[2Jclear" in log
    assert "verbose" not in log


def test_a_terminal_gets_a_row_for_each_subject():
    script = """if True:
        from orchestrator.cli.progress import open_view
        from orchestrator.events import Reporter
        view = open_view(verbose=False)
        for name in ("[red]one", "two"):
            Reporter(view.handle, name).stage("building")
        input()
        view.close()"""
    ours, theirs = pty.openpty()
    env = {**os.environ, "TERM": "xterm"}
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stderr=theirs, env=env
    ) as child:
        os.close(theirs)
        screen = b""
        while screen.count(b"building (") < 2:
            screen += os.read(ours, 4096)
        child.communicate(b"\n")
    os.close(ours)
    assert b"[red]one" in screen
    assert b"two" in screen


@pytest.mark.parametrize("arguments", [["--version"], ["--help"], ["build", "--help"]])
def test_help_imports_no_heavy_library(arguments):
    outcome = orchestrate(*arguments, env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in outcome.stderr.splitlines()}
    assert "typer" in imported
    heavy = {"numpy", "onnx", "cv2", "paramiko", "docker", "jinja2", "requests", "tomlkit", "yaml"}
    assert not {*heavy, "orchestrator.heads"} & imported


def test_the_shell_completes_commands_and_flags():
    def complete(*words):
        env = {"_ORCHESTRATE_COMPLETE": "complete_bash", "COMP_CWORD": str(len(words))}
        env["COMP_WORDS"] = " ".join(["orchestrate", *words])
        return orchestrate(env={**os.environ, **env}).stdout.split()

    assert complete("fle") == ["fleet"]
    assert complete("build", "--prec") == ["--precision"]


def test_converting_in_fp32_loads_no_runtime(tmp_path):
    """They would add half to its memory."""
    script = (
        "import sys, orchestrator; orchestrator.convert(*sys.argv[1:]);"
        "print({'cv2', 'onnxruntime'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, SHAPES_CFG, tmp_path / "m.onnx"]
    assert subprocess.check_output(command, text=True) == "set()\n"
