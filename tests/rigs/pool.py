"""A project whose host `pool` is a namespace of the test cluster."""

import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import tomlkit

from orchestrator.config.hosts import ImageSettings
from orchestrator.images.catalogue import find_image
from orchestrator.images.recipe import recipe_for, tag_in_registry
from tests import doubles
from tests.rigs.bases import download_wheels, python_base
from tests.rigs.image_servers import Index
from tests.support.cli import COMMAND, orchestrate
from tests.support.requirements import compile_library

BASE = "python-base:1"
IMAGES = {"base": {"rtx": BASE}}
DOUBLE = "8.5.2"
# The calls with which the probe reads a GPU. Its name comes from the image.
DRIVER = """
#include <stdlib.h>
#include <string.h>
int cuInit(unsigned flags) { return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = 0; return 0; }
int cuDeviceGetName(char *name, int size, int device) { strcpy(name, getenv("GPU")); return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = 16ul << 30; return 0; }
int cuDeviceGetAttribute(int *value, int which, int device) {
    *value = which == 75 ? 7 : 5;
    return 0;
}
"""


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


def push_double_images(cluster, dockerd, folder):
    """Images in which a pod finds a GPU and the TensorRT double. Return them by that GPU.

    The first stands in for the pinned image of `DOUBLE`, in a repository of its own.
    """
    context, installed = folder / "context", Path(sysconfig.get_path("purelib"))
    double = doubles.install(context / "site", f"{DOUBLE}.2", gpu="7.5", journal=None)
    unneeded = shutil.ignore_patterns("tests", "test", "transformers", "libonnxruntime.so*")
    for name in ("numpy", "numpy.libs", "onnx", "onnxruntime", "google", "ml_dtypes"):
        shutil.copytree(installed / name, double.folder / name, ignore=unneeded)
    for path in (installed / "typing_extensions.py", *installed.glob("onnx-*.dist-info")):
        (shutil.copytree if path.is_dir() else shutil.copy)(path, double.folder / path.name)
    compile_library("-xc", "-", "-o", context / "libcuda.so.1", input=DRIVER, text=True)
    (context / "Dockerfile").write_text(
        f"FROM {BASE}\nCOPY site /opt/board\nCOPY libcuda.so.1 /usr/lib/wsl/lib/\n"
        "ARG GPU\nENV GPU=$GPU LD_LIBRARY_PATH=/usr/lib/wsl/lib\n"
    )
    pinned = tag_in_registry(recipe_for(find_image(f"trt{DOUBLE}"), ImageSettings()).tag)
    tags = {"Tesla T4": pinned, "Quadro RTX 4000": "other"}
    images = {gpu: f"{cluster.registry.address}/doubles:{tag}" for gpu, tag in tags.items()}
    login = cluster.registry.log_in(folder / "docker")
    for gpu, reference in images.items():
        dockerd.docker("build", f"--build-arg=GPU={gpu}", f"--tag={reference}", context)
        dockerd.docker("push", reference, env=login)
    return images


class PoolProject:
    """`env` has what its commands need. They run under the shipped Role."""

    def __init__(self, cluster, namespace, folder):
        self.cluster, self.namespace, self.folder = cluster, namespace, Path(folder)
        self.env = cluster.registry.log_in(self.folder / "docker")
        del self.env["ORCHESTRATE_REGISTRY"]
        self.env["KUBECONFIG"] = str(cluster.add_namespace(namespace))
        self.configure()

    def configure(self, host=None, **kubernetes):
        registry = self.cluster.registry
        # The images are shared, and each project has a store of its own.
        pool = {"pull_secrets": ["login"], "image_registry": registry.repository} | kubernetes
        config = {
            "store": {"registry": f"{registry.address}/{self.namespace}"},
            "images": IMAGES,
            "hosts": {"pool": {"kubernetes": pool} | (host or {})},
        }
        (self.folder / "orchestrate.toml").write_text(tomlkit.dumps(config))

    def use_double(self, host=None, **kubernetes):
        images = f"{self.cluster.registry.address}/doubles"
        self.configure({"tensorrt": DOUBLE} | (host or {}), image_registry=images, **kubernetes)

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
