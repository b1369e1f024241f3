"""What `[[deploy]]` and `[fleet]` mean, and their mistakes. No host is contacted."""

import pytest

from orchestrator.config.load import load_config
from orchestrator.errors import InputError
from orchestrator.fleet import refresh
from orchestrator.fleet.desired import declared_deployments
from tests.support.darknet import write_model

START = """
hosts = {gate-1 = {groups = ["gates"]}, kiosk-1 = {}, bench = {}}
models = {people = {source = "tiny.cfg"}, ppe = {source = "tiny.cfg"}}
"""
DEPLOY = '[[deploy]]\nto = "gates"\nmodels = ["people"]\npath = "/opt/engines"\n'


@pytest.fixture
def write(tmp_path):
    write_model(tmp_path)

    def write(text):
        (tmp_path / "orchestrate.toml").write_text(START + text)
        return tmp_path / "orchestrate.toml"

    return write


def test_tables_for_one_folder_merge_and_the_later_wins(write):
    path = write("""
        [[deploy]]
        to = "all"
        models = ["people", "ppe"]
        path = "/opt/engines"
        precision = "fp32"
        batch = 2
        restart = "general"
        health = "general"

        [[deploy]]
        to = "gates"
        models = ["people"]
        path = "/opt//engines/"
        precision = "int8"
        restart = "particular"

        [[deploy]]
        to = "gate-1"
        models = ["ppe"]
        path = "~/other"
    """)
    gate, kiosk, _, other = declared_deployments(load_config(path))
    chosen = {name: (options.precision, options.batch) for name, options in gate.models.items()}
    assert chosen == {"people": ("int8", 2), "ppe": ("fp32", 2)}
    assert (gate.settings.restart, gate.settings.health) == ("particular", "general")
    assert (kiosk.models["people"].precision, kiosk.settings.restart) == ("fp32", "general")
    assert (other.host.name, other.settings.restart) == ("gate-1", None)
    assert other.models["ppe"].model_fields_set == set()


@pytest.mark.parametrize(
    ("text", "cause", "remedy"),
    [
        (DEPLOY.replace("gates", "gats"), "orchestrate.toml: deploy[1].to is 'gats'", "'gates'"),
        (DEPLOY + DEPLOY.replace("people", "peple"), ".toml: deploy[2].models lists", "'people'"),
        (DEPLOY + 'helth = "x"', ".toml: deploy[1].helth is not a known key", "'health'"),
        (DEPLOY + "[fleet]\nwaves = 2", ".toml: fleet.waves is not a known key", "'wave'"),
        (DEPLOY + '[fleet]\nbandwidth = "5Mb"', "fleet.bandwidth cannot be", "20Mbit/s"),
        (DEPLOY.replace("/opt/engines", "engines"), "deploy[1].path cannot be", "starting with /"),
        (DEPLOY.replace("/opt/engines", "/opt/.."), "deploy[1].path cannot be", "of its own"),
        (DEPLOY + "keep = 1", "deploy[1].keep cannot be 1", "2"),
        (DEPLOY + 'stop = "x"', "/opt/engines on gate-1 has a `stop` command", "`restart`"),
        (DEPLOY.replace('"people"', ""), "has no models", "List some"),
        (DEPLOY + 'preset = "yolov8"', "does not apply to people", "Leave it out"),
        ("", "has no [[deploy]] table", "`to`"),
    ],
)
def test_a_mistake_gets_its_place_and_a_remedy(write, text, cause, remedy):
    with pytest.raises(InputError) as caught:
        refresh(config=write(text))
    assert cause in caught.value.cause
    assert remedy in caught.value.remedy


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"limit": "gate1"}, "Did you mean 'gate-1'?"),
        ({"limit": ["kiosk-1,bench"]}, "No [[deploy]] table reaches kiosk-1, bench"),
        ({"max_failures": 0}, "--max-failures cannot be 0"),
    ],
)
def test_a_bad_flag(write, flags, message):
    with pytest.raises(InputError) as caught:
        refresh(config=write(DEPLOY), **flags)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("rate", "in_bytes"), [("5MB/s", 5e6), ("20 Mbit/s", 2.5e6), ("1.5MiB", 3 << 19), ("64k", 64e3)]
)
def test_rates(write, rate, in_bytes):
    assert load_config(write(f'[fleet]\nbandwidth = "{rate}"')).fleet.bandwidth == in_bytes
