from html.parser import HTMLParser
from pathlib import Path

import pytest

from orchestrator.fleet import DeviceStatus, FleetStatus, ModelStatus, report
from orchestrator.fleet.report import figures
from orchestrator.store.manifest import read_manifest
from orchestrator.values import Check

MANIFEST = read_manifest(Path(__file__).with_name("deployment-v1") / "current" / "people.trt.json")
MARKUP = '"><script>alert(1)</script><img src=x> {{ 7 * 7 }}'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def with_checks(dla_core=None, **checks):
    build = MANIFEST.build.model_copy(update={"dla_core": dla_core})
    return MANIFEST.model_copy(update={"checks": checks, "build": build})


def test_names_stay_text_and_the_page_fetches_nothing(tmp_path):
    manifest = with_checks(latency=Check.not_run(MARKUP))
    model = ModelStatus(MARKUP, MARKUP, "blocked", MARKUP, MARKUP, manifest)
    devices = (
        DeviceStatus(MARKUP, MARKUP, (model,), MARKUP, MARKUP, MANIFEST.fingerprint),
        DeviceStatus("kiosk", "/opt", (ModelStatus("ppe", "ppe.trt", "unreachable"),)),
    )
    page = Page(report(FleetStatus(devices), tmp_path / "new" / "fleet.html"))
    assert page.text.count(MARKUP) == 8
    assert page.text.count("not deployed here") == 2
    assert not page.tags & {"script", "img", "link", "iframe"}
    assert not page.attributes & {"src", "href"}
    assert "url(" not in page.text


@pytest.mark.parametrize(
    ("manifest", "texts"),
    [
        (with_checks(), ["not measured", "not checked", "not used"]),
        (
            with_checks(
                0,
                latency=Check.judged(None, median_ms=12.345),
                int8=Check.judged(None, accuracy={"int8": 71.26, "drop": 0.4}),
                dla_placement=Check.judged(None, dla_convolutions=15, convolutions=20),
            ),
            ["12.35 ms", "71.3 (-0.4)", "75%"],
        ),
        (
            with_checks(
                0,
                latency=Check.judged(None, median_ms="fast"),
                accuracy=Check.judged(None, error=0.0021),
                dla_placement=Check.judged(None, dla_convolutions=10**400, convolutions=0),
            ),
            ["not measured", "error 0.0021", "share unknown"],
        ),
        (
            with_checks(accuracy=Check.judged(None, error=0.1), int8=Check.not_run("a cache")),
            ["not measured", "not checked", "not used"],
        ),
    ],
)
def test_figures_are_shown_only_where_they_were_measured(manifest, texts):
    assert [figure.text for figure in figures(manifest)] == texts
