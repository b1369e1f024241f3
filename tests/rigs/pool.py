"""A project whose host `pool` is a namespace of the test cluster."""

import os
import subprocess
from pathlib import Path

import tomlkit

from orchestrator.images.catalogue import find_image
from tests.rigs.bases import download_wheels, python_base
from tests.rigs.image_servers import Index
from tests.support.cli import COMMAND, orchestrate

BASE = "python-base:1"
IMAGES = {"base": {"rtx": BASE}}


def push_rtx_image(cluster, dockerd, folder):
    """As a user does: `images push` builds it from the rendered Dockerfile."""
    download_wheels(find_image("rtx").pins)
    dockerd.add_base(BASE, python_base())
    env = os.environ | dockerd.env | cluster.registry.log_in(folder / "docker")
    env |= {"ORCHESTRATE_HOME": str(folder / "home"), "ORCHESTRATE_LOCKS": str(folder / "locks")}
    with Index() as index:
        (folder / "orchestrate.toml").write_text(tomlkit.dumps({"images": IMAGES | index.settings}))
        push = ["images", "push", "rtx", "--registry", cluster.registry.repository, "--json"]
        [reference] = orchestrate(*push, cwd=folder, env=env).json["targets"][0]["pushed"]
    return reference


class PoolProject:
    """`env` has what its commands need. They run under the shipped Role."""

    def __init__(self, cluster, namespace, folder):
        self.cluster, self.namespace, self.folder = cluster, namespace, Path(folder)
        self.env = cluster.registry.log_in(self.folder / "docker")
        del self.env["ORCHESTRATE_REGISTRY"]
        self.env["KUBECONFIG"] = str(cluster.add_namespace(namespace))
        self.configure()

    def configure(self, host=None, store=None, **kubernetes):
        registry = self.cluster.registry
        # The images are shared, and each project has a store of its own.
        pool = {"pull_secrets": ["login"], "image_registry": registry.repository} | kubernetes
        config = {
            "store": {"registry": f"{registry.address}/{self.namespace}"} | (store or {}),
            "images": IMAGES,
            "hosts": {"pool": {"kubernetes": pool} | (host or {})},
        }
        (self.folder / "orchestrate.toml").write_text(tomlkit.dumps(config))

    def start(self, *arguments):
        return subprocess.Popen(
            [*COMMAND, *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def kubectl(self, *arguments, **options):
        return self.cluster.kubectl(*arguments, f"--namespace={self.namespace}", **options)

    def items(self, kind, prefix="orchestrate-"):
        found = self.cluster.items(kind, self.namespace)
        return [each for each in found if each["metadata"]["name"].startswith(prefix)]

    def tags(self, prefix=""):
        return self.cluster.registry.tags(prefix, self.namespace)
