"""The load test in the application's own container, through a real dockerd."""

from orchestrator.fleet import refresh
from tests import doubles
from tests.rigs.bases import python_base
from tests.rigs.dockerd import Dockerd
from tests.rigs.fleet import XAVIER, Fleet, statuses
from tests.rigs.nvidia_runtime import NvidiaRuntime
from tests.support.requirements import old_python


def test_engines_and_their_shared_plugin_are_loaded_in_the_image(tmp_path, monkeypatch):
    runtime, python = NvidiaRuntime(tmp_path), old_python("3.8")
    with (
        Dockerd(nvidia_runtime=runtime.program) as dockerd,
        Fleet(
            tmp_path / "a,b",
            {"bench": XAVIER, "gate": XAVIER},
            docker_host=dockerd.env["DOCKER_HOST"],
        ) as fleet,
    ):
        dockerd.add_base("detector:7", python_base(python))
        site = tmp_path / "the image's own"
        in_image = doubles.install(site, "8.5.2.2", toolkit=True)
        packages = python.parents[1] / "lib/python3.8/site-packages"
        runtime.lend({"/opt/board": site, site: site, packages: packages})
        fleet.activate(monkeypatch)
        fleet.train("people", seed=0)
        fleet.train("ppe", seed=1)
        hosts = {
            "bench": {"builder": True, "runner": "native"},
            "gate": {"app_image": "detector:7"},
        }
        fleet.declare(["people", "ppe"], hosts, to="gate", decode="plugin")

        in_image.set(load_error="the image has another TensorRT")
        [result] = refresh().devices
        assert "does not load" in result.reason
        assert "the image has another TensorRT" in result.reason

        in_image.set(load_error=None)
        refuse = '[ "$1" = run ] && echo "no space left" && exit 125; exec /usr/bin/docker "$@"'
        fleet["gate"].install("docker", refuse)
        result = refresh()
        assert (result.halted, "could not be checked" in result.devices[0].reason) == (None, True)

        (fleet["gate"].system.folder / "bin" / "docker").unlink()
        assert statuses(refresh()) == ["updated"]
        assert (len(in_image.journal("load")), fleet["gate"].double.journal("load")) == (3, [])
        fleet["gate"].assert_whole_and_healthy()
        assert (fleet["gate"].deployment / "current" / "libyolo_layer.so").is_file()
        assert dockerd.containers() == []
