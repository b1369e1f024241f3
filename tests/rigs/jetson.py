"""A stand-in Jetson: a real sshd that sees a board's system files, and nothing else does.

    client = SshClient(tmp_path / "laptop")
    with Jetson(tmp_path / "gate", "xavier-nx", "4.6") as board:
        host = client.add("gate", board)
        board.flash("5.1.2")
        board.double.set(wrong_outputs=0.5)

Its `python3` is a real Python 3.6 on JetPack 4 and 3.8 after that, with the strict double of that
JetPack's TensorRT. It has Docker only with a `docker_host`.
"""

import shlex
import shutil
import subprocess
import time
from functools import cache
from pathlib import Path

from orchestrator.platforms.boards import boards, jetpacks
from tests import doubles
from tests.rigs.sshd import Sshd
from tests.support.requirements import old_python, require

# Changes to an overlay's layers are undefined once it is mounted, so the layers hold only links
# to what `flash` rewrites.
_LINKS = {
    "etc/nv_tegra_release": "nv_tegra_release",
    "usr/bin/python3": "python3",
    "usr/bin/nvidia-container-cli": "nvidia-container-cli",
    "usr/sbin/nvpmodel": "nvpmodel",
    "usr/local/cuda": "cuda",
    "usr/lib/aarch64-linux-gnu/tegra": "tegra",
}
_ENTER = """
set -e
here=$PWD
cd "$1"
hostname "$2"
shift 2
mount --bind firmware /sys/firmware
mount --bind class /sys/class
mount --bind dpkg /var/lib/dpkg
mount --bind meminfo /proc/meminfo
mount -t overlay overlay -o lowerdir=etc:/etc /etc
mount -t overlay overlay -o lowerdir=usr:/usr /usr
cd "$here"
exec "$@"
"""
_UNSHARE = ["unshare", "--mount", "--uts", "--propagation", "private"]
_GPU_DEVFREQ = {
    "tegra210": "57000000.gpu",
    "tegra186": "17000000.gp10b",
    "tegra194": "17000000.gv11b",
    "tegra234": "17000000.ga10b",
}
_BINDINGS_VERSIONS = {
    "5.0.6": "5.0.6.3",
    "5.1.6": "5.1.6.1",
    "6.0.1": "6.0.1.10",
    "7.1.3": "7.1.3.0",
    "8.0.1": "8.0.1.6",
    "8.2.1": "8.2.1.9",
    "8.4.1": "8.4.1.5",
    "8.5.2": "8.5.2.2",
}


@cache
def _may_unshare():
    return shutil.which("unshare") and subprocess.run([*_UNSHARE, "true"]).returncode == 0


class JetsonSystem:
    """A board's files. A command that starts with `prefix` runs among them."""

    def __init__(self, folder, board, jetpack, *, module=None, docker=False, hostname="jetson"):
        require(_may_unshare(), "the right to make a mount namespace, which root has")
        self.folder = Path(folder)
        self.board = boards()[board]
        self.module = self.board.module(module) if module else self.board.modules[0]
        self.prefix = [*_UNSHARE, "sh", "-c", _ENTER, "sh", str(self.folder), hostname]

        # A link that leads nowhere hides the docker program of the machine underneath.
        for inside, name in (_LINKS | ({} if docker else {"usr/bin/docker": "absent"})).items():
            (self.folder / inside).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / inside).symlink_to(self.folder / name)
        tree = "firmware/devicetree/base"
        compatible = f"nvidia,p3509-0000+{self.module.part}\0nvidia,{self.board.soc}\0"
        self.write(f"{tree}/compatible", compatible)
        self.write(f"{tree}/model", f"NVIDIA {self.board.title} Developer Kit\0")
        self.write("nvpmodel", "#!/bin/sh\necho 'NV Power Mode: MAXN'; echo 0\n")
        self.write("tegra/libnvdla_compiler.so", "")
        self.set_memory(free_mib=self.module.memory_gib * 700)
        self.write("clock.env", "")
        self.fix_clocks(False)
        self.flash(jetpack)

    def write(self, name, text):
        """Write one of the board's files, in place. One that starts with `#!` is a program."""
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755 if text.startswith("#!") else 0o644)

    def set_memory(self, free_mib, swap_mib=1024):
        sizes = {
            "MemTotal": self.module.memory_gib * 970,
            "MemFree": free_mib // 2,
            "MemAvailable": free_mib,
            "SwapTotal": swap_mib,
            "SwapFree": swap_mib,
        }
        self.write("meminfo", "".join(f"{key}: {mib << 10:>12} kB\n" for key, mib in sizes.items()))

    def fix_clocks(self, fixed=True):
        """As jetson_clocks does. The video engine, which sorts first, is left the other way."""
        gpu = _GPU_DEVFREQ.get(self.board.soc, "gpu-gpc-0")
        for device, is_fixed in ((gpu, fixed), ("15340000.vic", not fixed)):
            self.write(f"class/devfreq/{device}/max_freq", "921600000\n")
            self.write(
                f"class/devfreq/{device}/min_freq", "921600000\n" if is_fixed else "76800000\n"
            )

    def set_toolkit(self, version):
        """Install the program that gives the version of NVIDIA's container toolkit."""
        lines = f"cli-version: {version}\nlib-version: 0.11.0+jetpack"
        self.write("nvidia-container-cli", f"#!/bin/sh\necho '{lines}'\n")

    def set_clock(self, seconds):
        """Set the time that its Python sees, in seconds since 1970. Files keep their real times."""
        library = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)
        require(library, "libfaketime")
        self.write(
            "clock.env",
            f"export LD_PRELOAD={library} FAKETIME={round(seconds - time.time()):+} "
            "NO_FAKE_STAT=1 FAKE_UTIME=0 FAKETIME_DONT_FAKE_MONOTONIC=1\n",
        )

    def flash(self, jetpack, *, bindings=True, **settings):
        """Install a JetPack, such as `4.6` or `5.1.2`. Other keywords go to the TensorRT double."""
        self.jetpack = release = {row.name: row for row in jetpacks()}[jetpack]
        major, revision = release.l4t.split(".", 1)
        self.write(
            "nv_tegra_release",
            f"# R{major} (release), REVISION: {revision}, GCID: 29689809, BOARD: t186ref, "
            "EABI: aarch64, DATE: Wed Feb  2 21:33:23 UTC 2022\n",
        )
        cuda, cudnn, tensorrt = release.cuda, release.cudnn, release.tensorrt
        packages = {
            "nvidia-l4t-core": f"{release.l4t}-20220219090344",
            f"cuda-cudart-{cuda.replace('.', '-')}": f"{cuda}.300-1",
            f"libcudnn{cudnn.split('.')[0]}": f"{cudnn}.32-1+cuda{cuda}",
            f"libnvinfer{tensorrt.split('.')[0]}": f"{tensorrt}-1+cuda{cuda}",
        }
        self.write(
            "dpkg/status",
            "".join(
                f"Package: {name}\nStatus: install ok installed\nArchitecture: arm64\n"
                f"Version: {version}\nDescription: a stand-in\n\n"
                for name, version in packages.items()
            ),
        )
        (self.folder / f"cuda-{cuda}").mkdir(exist_ok=True)
        (self.folder / "cuda").unlink(missing_ok=True)
        (self.folder / "cuda").symlink_to(f"cuda-{cuda}")

        environment = self._install_tensorrt(settings) if bindings else {}
        interpreter = old_python("3.6" if release.python == "3.6" else "3.8")
        words = ["env", *(f"{key}={value}" for key, value in environment.items()), str(interpreter)]
        clock = shlex.quote(str(self.folder / "clock.env"))
        self.write("python3", f'#!/bin/sh\n. {clock}\nexec {shlex.join(words)} "$@"\n')

    def _install_tensorrt(self, settings):
        site, version = self.folder / "site", self.jetpack.tensorrt
        self.double = doubles.install(
            site,
            _BINDINGS_VERSIONS.get(version, version),
            dla_cores=self.board.facts(self.module).dla_cores,
            gpu=self.board.compute_capability,
            toolkit=True,
            **settings,
        )
        doubles.build_libcuda(site)
        if not (self.folder / "cuda/bin").exists():
            (self.folder / "cuda/bin").symlink_to(site / "cuda/bin")
        return {**self.double.env, "LD_LIBRARY_PATH": site}


class Jetson(Sshd):
    """A `JetsonSystem`, as `.system`, behind an sshd. The folder's name is its hostname."""

    def __init__(
        self, folder, board="xavier-nx", jetpack="5.1.2", *, module=None, docker_host=None
    ):
        folder = Path(folder)
        self.system = JetsonSystem(
            folder / "system",
            board,
            jetpack,
            module=module,
            docker=docker_host is not None,
            hostname=folder.name,
        )
        self.flash = self.system.flash
        env = {"PATH": "/usr/bin:/bin"} | ({"DOCKER_HOST": docker_host} if docker_host else {})
        super().__init__(folder, env=env, prefix=self.system.prefix)

    @property
    def double(self):
        return self.system.double
