"""The commands of docs/fleets.md, run by a shell as they are written."""

import re
import shlex
import subprocess

from orchestrator.files import sha256_of
from tests.rigs.fleet import NANO, XAVIER, Fleet
from tests.support.cli import COMMAND
from tests.support.darknet import write_model, write_weights
from tests.support.data import ROOT
from tests.support.shapes import shapes_pictures

PAGE = (ROOT / "docs" / "fleets.md").read_text()


def blocks(language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL))


def shell(lines, **options):
    script = f'orchestrate() {{ {shlex.join(COMMAND)} "$@"; }}\n{lines}'
    script = script.replace("soak = 20", "soak = 0")  # The one change, which saves minutes.
    return subprocess.run(["sh", "-ec", script], capture_output=True, text=True, **options)


def follow_the_examples(fleet):
    """Run each command. The lines after it must be in its output, where `...` is any text."""
    output = ""
    for line in blocks("console").splitlines():
        if switched := re.fullmatch(r"# (\S+) is switched (on|off)", line):
            board = fleet[switched[1]]
            board.start() if switched[2] == "on" else board.stop()
        elif line.startswith("$ "):
            output = re.sub(" +", " ", shell(line[2:], cwd=fleet.project / "site").stdout)
        else:
            pattern = ".*".join(map(re.escape, re.sub(" +", " ", line).split("...")))
            assert re.search(f"^{pattern}$", output, re.MULTILINE), f"{line}\n{output}"


def test_from_an_empty_folder_to_a_rolled_back_fleet(tmp_path, monkeypatch):
    with Fleet(tmp_path, {"gate-1": XAVIER, "gate-2": XAVIER, "kiosk-1": NANO}) as fleet:
        fleet.activate(monkeypatch)
        training = fleet.client.home / "training"
        cfg = write_model(training, "people")
        for number in (2, 3, 4):
            write_weights(cfg, training / f"people-v{number}.weights", seed=number)
        shapes_pictures(training / "frames", 20)
        bad = sha256_of(training / "people-v3.weights")
        for board in fleet:
            board.install("sudo", 'echo "$3" >> ~/journal')
            board.install("detector", f"! grep -q {bad} ~/engines/current/people.trt.json")
            board.deployment = board.home / "engines"

        done = shell(blocks("sh"))
        assert done.returncode == 0, done.stdout + done.stderr
        said = done.stdout
        assert re.search(r"3 planned\. Builds: 2\. Transfers: 3, about [\d.]+ KiB in all", said)
        [release] = set(re.findall(r"people +stale +(\w{8}) +000001 +weights changed", said))
        assert f"Release: {release} (v1) in ~/engines." in said
        assert "Devices: 3 rolled back." in said
        assert fleet.builds() == {"gate-1": 2, "gate-2": 0, "kiosk-1": 2}
        assert [b.manifest()["build"]["precision"] for b in fleet] == ["int8", "int8", "fp16"]
        assert [board.journal for board in fleet] == [["restart"] * 3] * 3
        assert (fleet.project / "site" / "fleet.html").read_text().count("The release is held") == 3
        first = sha256_of(training / "people.weights")
        assert [board.weights() for board in fleet] == [first] * 3

        follow_the_examples(fleet)
        assert [board.weights() for board in fleet] == [first] * 3


def test_the_python_example(pair, capsys):
    pair.declare(hosts={"gate-1": {"groups": ["gates"]}})
    exec(blocks("python"), {})
    assert capsys.readouterr().out == "{'updated': 1} None\n"
    assert "1 of 2 devices are up to date" in (pair.project / "fleet.html").read_text()
