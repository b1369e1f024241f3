"""A private Docker daemon, which leaves the host's network and its own Docker alone."""

import json
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from tests.support.requirements import require

NO_NETWORKING = ("iptables", "ip6tables", "ip-forward", "ip-masq")


class Dockerd:
    def __init__(self, nvidia_runtime=None, ca=None):
        self._trust = {"SSL_CERT_FILE": str(ca)} if ca else {}
        self._runtimes = {"nvidia": {"path": str(nvidia_runtime)}} if nvidia_runtime else {}

    def __enter__(self):
        program = shutil.which("dockerd") or shutil.which("/usr/sbin/dockerd")
        require(program and os.geteuid() == 0, "dockerd, and root to start it")
        # Not under pytest's folder, which is too long for a socket's path.
        self.folder = Path(tempfile.mkdtemp(prefix="dockerd-"))
        self.socket = self.folder / "sock"
        self.env = {"DOCKER_HOST": f"unix://{self.socket}"}
        settings = {
            "hosts": [self.env["DOCKER_HOST"]],
            "data-root": str(self.folder / "data"),
            "exec-root": str(self.folder / "exec"),
            "pidfile": str(self.folder / "pid"),
            "containerd-namespace": self.folder.name.replace("_", "x"),
            "runtimes": self._runtimes,
            "bridge": "none",
            **dict.fromkeys(NO_NETWORKING, False),
        }
        (self.folder / "daemon.json").write_text(json.dumps(settings))
        with (self.folder / "log").open("w") as log:
            # Its mounts end with it, however it ends.
            argv = ["unshare", "--mount", program, "--config-file", self.folder / "daemon.json"]
            self._process = subprocess.Popen(
                argv, stdout=log, stderr=log, env=os.environ | self._trust
            )
        try:
            self._await_answer()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        if running := self.docker("ps", "--quiet", check=False).split():
            self.docker("kill", *running, check=False)
        self._process.terminate()
        self._process.wait(60)
        shutil.rmtree(self.folder)

    def _await_answer(self):
        give_up = time.monotonic() + 60
        while not self.docker("info", "--format", "{{.Driver}}", check=False).strip():
            assert self._process.poll() is None, (self.folder / "log").read_text()
            assert time.monotonic() < give_up, (self.folder / "log").read_text()
            time.sleep(0.1)

    def docker(self, *arguments, check=True, env=None):
        """The output of a `docker` command."""
        done = subprocess.run(
            ["docker", *map(str, arguments)],
            env={**os.environ, **self.env, **(env or {})},
            capture_output=True,
            text=True,
        )
        assert not (check and done.returncode), done.stdout + done.stderr
        return done.stdout

    def inspect(self, name):
        return json.loads(self.docker("inspect", name))[0]

    def tags(self):
        return self.docker("images", "--format", "{{.Repository}}:{{.Tag}}").split()

    def containers(self):
        return self.docker("ps", "--all", "--format", "{{.Names}}").split()

    def admit(self, uid):
        """Let another user use the daemon."""
        self.folder.chmod(0o711)
        os.chown(self.socket, uid, -1)

    def add_base(self, tag, base):
        changes = [f"--change=ENV {name}={value}" for name, value in base.env.items()]
        self.docker("import", *changes, base.archive, tag)
