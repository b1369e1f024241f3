"""Standard streams that are closed, full or no longer read, and questions at a terminal."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.support.cli import COMMAND
from tests.support.requirements import require

FULL = "error: Cannot write the result to stdout: No space left on device.\n"


def run(command, redirections):
    """`>&9` is a pipe whose reader has gone."""
    require(os.path.exists("/dev/full") and shutil.which("bash"), "/dev/full and bash")
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer):
        line = f'exec "$@" 9>&{writer} {redirections}'
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
        return subprocess.run(["bash", "-c", line, "-", *command], pass_fds=[writer], **options)


def program(body):
    """A command line that runs `body` as a command's, with a `console`."""
    script = f"""if True:
        import os, sys
        from orchestrator.cli.console import Console
        from orchestrator.cli.streams import run_with_safe_streams
        def work():
            with Console(config_path=None, as_json=False, verbose=False) as console:
                {"; ".join(body)}
        sys.exit(run_with_safe_streams(work))"""
    return [sys.executable, "-c", script]


@pytest.mark.parametrize(
    ("line", "redirections", "code", "stderr"),
    [
        ("--help", ">&9", 0, ""),
        ("--version", ">/dev/full", 1, FULL),
        ("--help", ">/dev/full", 1, FULL),
        ("engines list", "<&- >&-", 0, ""),
        ("engines list --json", ">/dev/full", 1, FULL),
        ("engines lsit --json", ">&9 2>&9", 2, ""),
        ("engines", "2>/dev/full", 2, ""),
        ("engines lsit", "2>&-", 2, ""),
    ],
)
def test_a_command_keeps_its_exit_code(line, redirections, code, stderr):
    done = run([*COMMAND, *line.split()], redirections)
    assert (done.returncode, done.stdout, done.stderr) == (code, "", stderr)


def test_a_full_stdout_does_not_hide_a_failure():
    done = run([*COMMAND, "build", "--json"], ">/dev/full")
    assert done.returncode == 2
    assert done.stderr.startswith("error: Missing option")
    assert done.stderr.endswith(FULL)


def test_no_file_takes_the_number_of_a_closed_stream():
    body = ["assert not console.can_ask", "print('x')", "return os.open(os.devnull, os.O_RDONLY)"]
    assert run(program(body), "<&- >&- 2>&-").returncode > 2


def test_a_slow_reader_of_a_non_blocking_pipe_gets_everything():
    body = ["os.set_blocking(1, False)", "console.show(None, 'x' * 1_000_000)", "return 0"]
    assert run(program(body), "").stdout == "x" * 1_000_000 + "\n"


@contextmanager
def at_terminal(body, **streams):
    """Start a program whose controlling terminal is its stdin, and survives a hang-up."""
    ours, theirs = os.openpty()
    setup = [
        "import fcntl, signal, termios",
        "signal.signal(signal.SIGHUP, signal.SIG_IGN)",
        "fcntl.ioctl(0, termios.TIOCSCTTY, 0)",
    ]
    streams = {"stdin": theirs, "stdout": subprocess.PIPE, "stderr": theirs, **streams}
    options = {"start_new_session": True, "text": True, "env": {**os.environ, "TERM": "xterm"}}
    with (
        subprocess.Popen(program([*setup, *body]), **streams, **options) as child,
        open(ours, "r+b", buffering=0) as terminal,
    ):
        os.close(theirs)
        yield child, terminal


def read_until(terminal, text):
    screen = b""
    while text not in screen:
        screen += terminal.read(4096)


def test_a_question_is_asked_on_the_terminal_wherever_stderr_goes():
    body = ["print(console.can_ask, console.confirm('Sure?'), console.secret('Word:'))"]
    with at_terminal(body, stderr=subprocess.PIPE) as (child, terminal):
        read_until(terminal, b"Sure? [y/N] ")
        terminal.write(b"y\n")
        read_until(terminal, b"Word: ")
        terminal.write(b"horse\n")
        assert child.communicate() == ("True True horse\n", "")


def test_a_background_job_cannot_ask():
    body = [
        "os.fork() and sys.exit(os.wait()[1])",
        "os.setpgid(0, 0)",
        "print(console.can_ask, console.confirm('Sure?'), console.secret('Word:'))",
    ]
    with at_terminal(body) as (child, _):
        assert child.communicate()[0] == "False False None\n"


@pytest.mark.parametrize(("method", "answer"), [("confirm", "False"), ("secret", "None")])
def test_a_terminal_that_hangs_up_gives_no_answer(method, answer):
    body = [f"print(console.{method}('Well?'))"]
    with at_terminal(body, stderr=subprocess.PIPE) as (child, terminal):
        read_until(terminal, b"Well?")
        terminal.close()
        stdout, stderr = child.communicate()
    assert (stdout, "Traceback" in stderr, "ignored" in stderr) == (f"{answer}\n", False, False)


def test_the_live_view_outlasts_its_terminal():
    body = [
        "console.reporter.stage('building')",
        "__import__('select').select([0], [], [])",
        "console.reporter.note('more')",
        "console.show(None, 'built')",
        "return 3",
    ]
    with at_terminal(body) as (child, terminal):
        read_until(terminal, b"building (")
        terminal.close()
        assert (child.communicate()[0], child.returncode) == ("built\n", 3)
