import json
import os
import subprocess
import sys

import pytest

from orchestrator.config.hosts import Host
from orchestrator.errors import Blocked
from orchestrator.platforms.boards import assumed_facts
from orchestrator.platforms.readings import Readings, interpret
from orchestrator.remote.jobs.job import Job
from orchestrator.remote.probe import probe
from orchestrator.remote.transports.base import Completed
from orchestrator.remote.transports.connections import Connections
from tests.rigs.jetson import JetsonSystem
from tests.support.requirements import compile_library, old_python, require_rtx

BARE = {"hostname": "box", "system": "Linux", "architecture": "x86_64", "python": "3.8.10"}


class Inside:
    """The local transport, among a board's files."""

    def __init__(self, system, host):
        self.host = host
        self._prefix = system.prefix
        self._local = Connections().open(Host(name="local"))

    def run(self, argv, **options):
        return self._local.run([*self._prefix, "env", "PATH=/usr/bin:/bin", *argv], **options)


class Replying:
    host = Host(name="box", ssh="box")

    def __init__(self, reply):
        self._reply = reply

    def run(self, argv, *, sink, **options):
        sink(self._reply)
        return Completed(0, b"", b"")


def probe_board(system, **host):
    return probe(Inside(system, Host(**{"name": "gate", "ssh": "gate", **host})))


def probe_here(**host):
    with Connections() as connections:
        return probe(connections.open(Host(name="local", **host)))


def facts_from(**readings):
    return interpret(Readings.model_validate(BARE | readings))


@pytest.mark.parametrize(
    ("board", "jetpack", "python"),
    [("nano", "4.3", "3.6."), ("xavier-nx", "4.6", "3.6."), ("orin-nx", "6.2.1", "3.8.")],
)
def test_a_board_is_read_as_the_tables_describe_it(tmp_path, board, jetpack, python):
    facts = probe_board(JetsonSystem(tmp_path, board, jetpack))
    expected = assumed_facts(board, jetpack if jetpack.count(".") == 2 else f"{jetpack}.0")
    assert facts.fingerprint == expected.fingerprint
    assert (facts.board, facts.jetpack, facts.dla_cores) == (board, jetpack, expected.dla_cores)
    assert (facts.hostname, facts.architecture, facts.power_mode) == ("jetson", "aarch64", "MAXN")
    assert facts.python.startswith(python)
    assert (facts.has_bindings, facts.has_numpy, facts.has_dla_compiler) == (True, True, True)
    assert (facts.swap_free_mib, facts.docker) == (1024, None)


@pytest.mark.parametrize(
    ("board", "jetpack"),
    [("nano", "4.6"), ("tx2", "4.6"), ("xavier-nx", "4.6"), ("orin-nx", "5.1.2")],
)
def test_fixed_clocks_are_seen_and_leave_the_fingerprint_alone(tmp_path, board, jetpack):
    system = JetsonSystem(tmp_path, board, jetpack)
    before = probe_board(system)
    system.fix_clocks()
    after = probe_board(system)
    assert (before.clocks_fixed, after.clocks_fixed) == (False, True)
    assert before.fingerprint == after.fingerprint


@pytest.mark.parametrize("limits", [{}, {"min": "", "max": ""}, {"min": "1", "max": "?"}])
def test_unreadable_clocks_are_unknown(limits):
    assert facts_from(gpu_frequencies=limits).clocks_fixed is None


def test_a_board_without_bindings_or_release_file_keeps_its_fingerprint(tmp_path):
    system = JetsonSystem(tmp_path, "xavier-nx", "5.1.2")
    whole = probe_board(system)
    system.flash("5.1.2", bindings=False)
    (tmp_path / "nv_tegra_release").unlink()
    with (tmp_path / "dpkg/status").open("a") as status:
        status.write("Package: libnvinfer10\nStatus: deinstall ok config-files\nVersion: 10.3\n")
    bare = probe_board(system)
    assert (whole.tensorrt, bare.tensorrt, bare.has_bindings) == ("8.5.2.2", "8.5.2", False)
    assert bare.fingerprint == whole.fingerprint


def test_a_dla_compiler_counts_wherever_the_loader_finds_it(tmp_path):
    system = JetsonSystem(tmp_path, "orin-nano", "6.2")
    library = tmp_path / "tegra/libnvdla_compiler.so"
    library.unlink()
    assert not probe_board(system).has_dla_compiler

    on_path = tmp_path / "site" / library.name  # The board's Python has it in LD_LIBRARY_PATH.
    on_path.touch()
    assert probe_board(system).has_dla_compiler
    on_path.unlink()

    system = JetsonSystem(tmp_path / "other", "orin-nano", "6.2")
    (system.folder / "tegra" / library.name).unlink()
    compile_library("-xc", "/dev/null", "-o", library)
    cache = system.folder / "etc/ld.so.cache"
    subprocess.run(["/sbin/ldconfig", "-X", "-i", "-C", cache, library.parent], check=True)
    assert probe_board(system).has_dla_compiler
    library.unlink()
    assert not probe_board(system).has_dla_compiler


def test_on_a_jetson_itself_the_system_python_has_the_bindings(tmp_path, monkeypatch):
    system = JetsonSystem(tmp_path, "xavier-nx", "4.6")
    monkeypatch.setattr(sys, "executable", str(old_python("3.8")))
    facts = probe_board(system, ssh=None)
    assert (facts.interpreter, facts.has_bindings) == ("/usr/bin/python3", True)
    system.flash("4.6", bindings=False)
    assert probe_board(system, ssh=None).interpreter == sys.executable


def test_the_version_of_tensorrt_rtx_is_its_own():
    require_rtx()
    import tensorrt_rtx

    assert probe_here().tensorrt_rtx == tensorrt_rtx.__version__


@pytest.mark.parametrize(
    ("files", "version"),
    [
        ({"tensorrt/__init__.py": 'raise SystemExit\n__version__ = "8.6.1"'}, "8.6.1"),
        (
            {
                "tensorrt/__init__.py": "from tensorrt_bindings import *",
                "tensorrt_bindings/__init__.py": "1 / 0\n__version__ = '10.0.1.post1'",
            },
            "10.0.1",
        ),
        ({"tensorrt.py": "print('noise'); __version__ = '.'.join('721')"}, "7.2.1"),
        ({"tensorrt/__init__.py": "import os; os.abort()"}, None),
        ({"tensorrt/__init__.py": "import libnvdla"}, None),
        ({"tensorrt/notes.txt": "a mere folder"}, None),
    ],
)
def test_bindings_are_imported_only_as_a_last_resort(tmp_path, monkeypatch, files, version):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "cwd").mkdir()
    (tmp_path / "cwd/glob.py").write_text("raise SystemExit('not the real glob')")
    monkeypatch.chdir(tmp_path / "cwd")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    before = sorted(tmp_path.rglob("*"))
    facts = probe_here(python=str(old_python("3.6")), workdir=str(tmp_path / "not/yet"))
    assert (facts.tensorrt if facts.has_bindings else None) == version
    assert facts.disk_free_mib > 0
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("python", "message"),
    [("python-that-is-missing", "has no Python interpreter"), ("false", "failed on local: status")],
)
def test_a_bad_interpreter_is_explained(python, message):
    with pytest.raises(Blocked, match=message):
        probe_here(python=python)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (
            """[ $1 = info ] && echo '{"ServerVersion": "20.10.7", "DockerRootDir": "/tmp/x","""
            """ "Runtimes": {"runc": {}, "nvidia": {}}}' || printf 'b:1\\n<none>:<none>\\na:2'""",
            {"problem": None, "runtimes": ("nvidia", "runc"), "images": ("a:2", "b:1")},
        ),
        ("""echo '{"ServerErrors": ["permission denied"]}'""", {"problem": "permission denied"}),
        ("echo 'Cannot connect' >&2; exit 1", {"problem": "Cannot connect", "version": None}),
    ],
)
def test_dockers_answers_are_read(tmp_path, monkeypatch, script, expected):
    (tmp_path / "docker").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "docker").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/socket")
    assert probe_here().docker.model_dump(include=set(expected)) == expected


def test_a_program_that_hangs_is_given_up_on():
    script = (
        "from builders.onboard import probe; probe.TIMEOUT_SECONDS = 0.2\n"
        "print(probe.in_background(lambda: probe.output_of('sleep', '600'))())"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert b"no answer in 0.2 s" in done.stdout


def test_a_gpu_is_read_with_its_driver():
    facts = facts_from(
        gpu={"name": "Tesla T4", "compute_capability": "7.5", "memory_bytes": 15 << 30},
        driver="NVRM version: NVIDIA UNIX x86_64 Kernel Module  418.87.01  Wed Sep 25 2019",
        tensorrt_header="5.1.5",
        cuda_folder="/usr/local/cuda-10.1",
    )
    assert (facts.gpu_memory_mib, facts.driver, facts.is_jetson) == (15360, "418.87.01", False)
    assert facts.fingerprint.model_dump(exclude_none=True) == {
        "device": "Tesla T4",
        "compute_capability": "7.5",
        "tensorrt": "5.1.5",
        "cuda": "10.1",
    }


def test_a_gpu_that_is_broken_or_hidden_is_not_no_gpu():
    facts = facts_from(gpu={"error": "cuInit gave CUDA_ERROR_NO_DEVICE"}, visible_devices="")
    assert facts.gpu_problem == "cuInit gave CUDA_ERROR_NO_DEVICE (CUDA_VISIBLE_DEVICES is '')"
    assert "not in the board table" in facts_from(compatible="nvidia,tegra999").gpu_problem
    assert facts_from().gpu_problem is None


def test_what_a_device_says_stays_plain_text():
    facts = facts_from(
        hostname="a\x1b[2Jb\nc" + "x" * 9000,
        compatible="nvidia,tegra194",
        model="Own\x07 board\0",
        tensorrt="8.5/../../x",
        packages={"nvidia-l4t-core": "../35"},
        power={"text": "NV Power Mode: \x1b]0;x"},
    )
    assert facts.hostname.startswith("a?[2Jb cxx")
    assert len(facts.hostname) == 400
    assert (facts.gpu, facts.power_mode) == ("Own? board", "?]0;x")
    assert (facts.tensorrt, facts.l4t) == ("8.5", None)


def test_a_login_scripts_chatter_is_ignored():
    reply = b"Welcome!\nreadings " + json.dumps(BARE).encode() + b"\nGoodbye\n"
    assert probe(Replying(reply)).hostname == "box"


@pytest.mark.parametrize(
    "reply",
    [
        pytest.param(b"", id="empty"),
        pytest.param(b"\nreadings [1]", id="a list"),
        pytest.param(b"\nreadings " + b"[" * 100_000, id="deep"),
        pytest.param(b"\nreadings " + json.dumps(BARE | {"free_bytes": -1}).encode(), id="range"),
        pytest.param(b"x" * (5 << 20), id="endless"),
    ],
)
def test_a_garbled_reply_is_refused(reply):
    with pytest.raises(Blocked, match="reply from box cannot be read"):
        probe(Replying(reply))


def test_the_cuda_driver_is_asked_about_the_gpu(tmp_path):
    (tmp_path / "driver.c").write_text("""
        #include <stdlib.h>
        #include <string.h>
        int cuInit(int flags) { return getenv("BROKEN") ? 803 : 0; }
        int cuGetErrorName(int error, char **name) { *name = "DRIVER_MISMATCH"; return 0; }
        int cuDeviceGet(int *device, int ordinal) { *device = 5; return 0; }
        int cuDeviceGetName(char *name, int size, int d) { strcpy(name, "A10"); return d - 5; }
        int cuDeviceTotalMem_v2(size_t *size, int d) { *size = 24ul << 30; return d - 5; }
        int cuDeviceGetAttribute(int *n, int key, int d) { *n = key == 75 ? 8 : 6; return d - 5; }
    """)
    compile_library("driver.c", "-o", "libcuda.so.1", cwd=tmp_path)
    system = JetsonSystem(tmp_path / "system", "nano", "4.6")
    system.write("firmware/devicetree/base/compatible", "")
    system.write("pci/0000:01:00.0/vendor", "0x10de\n")
    system.write("pci/0000:01:00.0/class", "0x030200\n")
    fit_card = 'mount --bind "$0" /sys/bus/pci/devices && exec "$@"'
    system.prefix += ["sh", "-c", fit_card, str(system.folder / "pci")]
    system.prefix += ["env", f"LD_LIBRARY_PATH={tmp_path}"]

    facts = probe_board(system, python=str(old_python("3.6")))
    assert (facts.gpu, facts.compute_capability, facts.gpu_memory_mib) == ("A10", "8.6", 24576)
    system.prefix += ["BROKEN=1"]
    facts = probe_board(system, python=str(old_python("3.6")))
    assert facts.gpu is None
    assert facts.gpu_problem.startswith("cuInit gave DRIVER_MISMATCH")


def test_a_running_builder_is_noticed():
    arguments = Job.command[1:]
    with subprocess.Popen(
        [sys.executable, "-c", "open(0).read()", *arguments], stdin=subprocess.PIPE
    ):
        assert probe_here().building
