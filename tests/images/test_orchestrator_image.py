import json
import os
import shutil
import ssl

import certifi

from tests.rigs.bases import python_base
from tests.rigs.dockerd import Dockerd
from tests.support.darknet import write_model
from tests.support.data import ROOT
from tests.support.requirements import require, slow

USER = 54321


@slow
def test_the_top_level_dockerfile_builds_an_engine_for_any_user(tmp_path):
    require(shutil.which("docker"), "Docker's client")
    # Both bases are one local image: Python, this machine's pip settings, and Docker's client.
    context = tmp_path / "base"
    context.mkdir()
    shutil.copy(shutil.which("docker"), context)
    shutil.copy(ssl.get_default_verify_paths().cafile or certifi.where(), context / "ca.pem")
    (context / "Dockerfile").write_text(
        "FROM python\nCOPY docker /usr/local/bin/\nCOPY ca.pem /\nENV PIP_CERT=/ca.pem\n"
    )
    project = write_model(tmp_path / "project").parent
    os.chown(project, USER, USER)

    with Dockerd() as dockerd:
        dockerd.add_base("python", python_base())
        dockerd.docker("build", "--tag=base", context)
        bases = ["--build-arg=BASE=base", "--build-arg=DOCKER_CLIENT=base"]
        dockerd.docker("build", "--network=host", *bases, "--tag=orchestrate", ROOT)
        run = ["run", "--rm", "--network=none", f"--user={USER}", f"--volume={project}:/work"]
        output = dockerd.docker(*run, "orchestrate", "build", "--model=tiny.cfg", "--json")

    [build] = json.loads(output)["builds"]
    assert (build["target"], build["status"]) == ("rtx", "built")
    assert (project / "engines/rtx/tiny.trt").stat().st_uid == USER
