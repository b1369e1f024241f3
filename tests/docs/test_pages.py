"""The manual says what the product does. Pages about devices are run beside their own tests."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from orchestrator.config.load import load_config
from orchestrator.remote.kubernetes.images import declared_image
from tests.docs.generate import DOCS, GENERATED, commands
from tests.rigs.registry import Distribution
from tests.support.caffe import write_googlenet
from tests.support.cli import COMMAND, orchestrate
from tests.support.darknet import write_model
from tests.support.data import DATA, ROOT, needs_data
from tests.support.detectors import write_detector
from tests.support.manual import Example, examples
from tests.support.modnet import write_modnet
from tests.support.onnx_models import write_classifier, write_yolov8
from tests.support.requirements import require_rtx
from tests.support.shapes import shapes_pictures
from tests.support.ssd import stock_bytes

PAGES = [ROOT / "README.md", *DOCS.rglob("*.md"), *(ROOT / "examples").rglob("*.md")]
COMMANDS = dict(commands())


def blocks(page, language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL))


def run(example, expect=0):
    """Run a page's command in a shell, compare its output with the page's, and return stdout."""
    script = f'orchestrate() {{ {shlex.join(COMMAND)} "$@"; }}\n{example.command}'
    done = subprocess.run(["sh", "-ec", script], capture_output=True, text=True)
    assert done.returncode == expect, done.stdout + done.stderr
    example.check(done.stdout, done.stderr)
    return done.stdout


def run_console_blocks(page, expect=0):
    shown = [each for each in examples((DOCS / page).read_text()) if each.shown is not None]
    assert shown
    for example in shown:
        run(example, expect)


@pytest.mark.parametrize("page", GENERATED)
def test_a_generated_page_is_current(page):
    if page == "models.md" and not DATA.is_dir():
        pytest.skip("the support table needs the third-party test models")
    assert (DOCS / page).read_text() == GENERATED[page](), "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / link if link else page
        assert target.exists(), link
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_command_in_the_manual_and_in_help_exists_with_its_flags():
    texts = [page.read_text() for page in PAGES] + [command.help for command in COMMANDS.values()]
    lines = re.findall(r"(?m)(?:^ *\$? ?|`)(orchestrate [a-z][^`#\n]*)", "\n".join(texts))
    assert len(lines) > 80
    for line in lines:
        name = next((name for name in COMMANDS if f"{line} ".startswith(f"{name} ")), None)
        assert name or any(known.startswith(f"{line} ") for known in COMMANDS), line
        if name:
            known = {flag for p in COMMANDS[name].params for flag in (*p.opts, *p.secondary_opts)}
            assert set(re.findall(r" (--[a-z0-9-]+)", line)) <= known, line


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Small generated models under the names that the pages use."""
    require_rtx()
    monkeypatch.chdir(tmp_path)
    write_model(tmp_path / "models", "yolov4")
    write_model(tmp_path / "tensorrt_demos" / "yolo", "yolov4-tiny")
    write_model(tmp_path, "people")
    shutil.copy("people.weights", "people_best.weights")
    write_yolov8(tmp_path / "yolov8n.onnx")
    write_detector(tmp_path / "best.onnx", "segment")
    write_classifier(tmp_path / "resnet.onnx")
    shapes_pictures(tmp_path / "frames", 2)
    write_modnet(tmp_path / "tensorrt_demos")
    Path("examples").symlink_to(ROOT / "examples")


@pytest.mark.parametrize(
    "page", ["models/darknet.md", "models/onnx.md", "engines.md", "tensorrt-demos.md"]
)
def test_a_pages_commands_run(project, page):
    if config := blocks(DOCS / page, "toml"):
        Path("orchestrate.toml").write_text(config)
    assert ": built" in "".join(map(run, examples((DOCS / page).read_text())))


@pytest.mark.parametrize("page", ["models.md", "images.md", "models/modnet.md"])
def test_a_page_shows_real_output(project, page):
    run_console_blocks(page)


@needs_data
@pytest.mark.parametrize("page", ["models/caffe.md", "models/ssd.md"])
def test_a_page_shows_real_output_for_a_third_party_model(project, page):
    write_googlenet(Path("tensorrt_demos"))
    Path("tensorrt_demos/ssd_mobilenet_v1_coco.pb").write_bytes(stock_bytes())
    run_console_blocks(page)


def test_the_registry_page_shows_what_a_colleague_sees(project, tmp_path, monkeypatch):
    with Distribution(tmp_path / "registry") as registry:
        monkeypatch.setenv("DOCKER_CONFIG", registry.log_in(tmp_path / "docker")["DOCKER_CONFIG"])
        page = (DOCS / "registry.md").read_text().replace("registry.example.com", registry.address)
        Path("orchestrate.toml").write_text(re.search(r"(?s)```toml\n(.*?)```", page)[1])
        orchestrate("build", "--model=yolov4-416", "--target=rtx")
        monkeypatch.setenv("ORCHESTRATE_HOME", str(tmp_path / "colleague"))
        assert len(list(map(run, examples(page)))) == 3


def test_the_kubernetes_pages_config_names_the_image_that_it_pushes(tmp_path):
    page = DOCS / "kubernetes.md"
    (path := tmp_path / "orchestrate.toml").write_text(blocks(page, "toml"))
    pool = load_config(path).hosts["t4-pool"]
    push = f"images push {declared_image(pool).name} --registry {pool.kubernetes.image_registry}\n"
    assert push in blocks(page, "sh")


def test_troubleshooting_shows_a_real_error(project):
    run_console_blocks("troubleshooting.md", expect=3)


def test_shown_output_may_differ_only_in_cuts_and_unstable_values():
    example = Example("", "a: built\n...\n  size  1.5 MiB (...)\n")
    example.check("a: built\nb\nc\n  size 20.0 KiB (d)\n", "[00:01] a: storing\n")
    for printed in ("a: cached\n  size 1.5 MiB (d)\n", "a: built\n  size 1.5 MiB (d)\nmore\n"):
        with pytest.raises(AssertionError):
            example.check(printed, "")


def test_the_python_example_runs(project, capsys):
    exec(blocks(DOCS / "python-api.md", "python"), {})
    assert "built yolov4-416.trt [('input', (1, 3, 416, 416))" in capsys.readouterr().out


def test_the_readme_shows_the_real_plan(project):
    command, shown = blocks(ROOT / "README.md", "console").split("$ ")[1].split("\n", 1)
    printed = orchestrate(*shlex.split(command)[1:]).stdout
    Example(command, shown).check(printed, "")
    assert shown.split("  approximates")[0] in printed  # With the image's real tag.
