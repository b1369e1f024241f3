from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.config.load import load_config, parse_config
from orchestrator.errors import InputError
from orchestrator.formats.lookup import find_models
from orchestrator.options import Options
from tests.support.darknet import write_model

TEXT = """\
[images]
mirror = "registry.example"
base = { a = "one" }

[hosts.gate-1]
ssh = "ssh://nvidia@gate-1.local"
groups = ["gates"]
images = { base = { b = "two" } }

[hosts.gpu-box]

[models.people]
source = "models/tiny.cfg"
size = "128x64"
calib = "frames"
max-drop = 2
"""


def load(folder, text):
    folder.mkdir(exist_ok=True)
    (folder / "orchestrate.toml").write_bytes(text.encode())
    return load_config(folder / "orchestrate.toml")


def test_it_is_found_from_below_and_its_paths_start_at_it(tmp_path, monkeypatch):
    root = tmp_path / "café au lait"
    load(root, TEXT)
    monkeypatch.chdir(write_model(root / "models").parent)
    config = load_config()
    assert [host.name for host in config.select_hosts("gates")] == ["gate-1"]
    assert config.hosts["gpu-box"].ssh == "gpu-box"
    assert config.hosts["gate-1"].images.base == {"a": "one", "b": "two"}
    assert config.local_host.images.mirror == "registry.example"

    model_set = find_models("people", Options(max_drop=1, precision="fp32"), config)
    assert (model_set.options.calib, model_set.options.max_drop) == (root / "frames", 1)
    assert model_set.models[0].engine.file_name() == "people-128x64.trt"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + TEXT,
        TEXT.replace("\n", "\r\n"),
        TEXT.replace(" = ", "\t=\t").replace("\n\n", " # à vérifier\n"),
    ],
)
def test_forms_that_mean_the_same(tmp_path, text):
    assert load(tmp_path, text) == load(tmp_path, TEXT)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("groups =", "gruops =", "hosts.gate-1.gruops is not a known key.\nDid you mean 'groups'?"),
        ("mirror =", '"[1]" =', "images.[1] is not a known key"),
        ("groups =", "float =", "hosts.gate-1.float is not a known key"),
        ("[models.", "[modles.", "modles is not a known key.\nDid you mean 'models'?"),
        ("source =", "sorce =", "models.people.sorce is not a known key.\nDid you mean 'source'?"),
        ("max-drop = 2", "preprocessing = { colour = 1 }", "Did you mean 'color'?"),
        ("max-drop = 2", "dla = false", "dla cannot be False.\nIt should be a whole number."),
        ("[hosts.gpu-box]", "[hosts.gpu.local]", "A name with a dot in it needs quotes"),
        ("[hosts.gpu-box]", "[hosts.a]\ntensorrt = 8.5", "It should be text, in quotes."),
        ("[hosts.gpu-box]", "[deploy]", "or [[NAME]] tables"),
        ('"frames"', '""', "models.people.calib is empty"),
        ("128x64", "wide", "models.people.size cannot be 'wide'.\nWrite it as WIDTHxHEIGHT"),
        ("[hosts.gpu-box]", '[hosts."../up"]', "'../up' cannot be a name"),
        ("[hosts.gpu-box]", "[hosts.gates]", "both a host and a group"),
        ("[hosts.gpu-box]", '[groups]\na = ["gate1"]', "Did you mean 'gate-1'?"),
        ("[images]", "version = 2\n[images]", "Upgrade orchestrate"),
        ("[images]", "[images", "line 1"),
    ],
)
def test_mistakes_name_the_file_the_key_and_the_remedy(tmp_path, old, new, words):
    with pytest.raises(InputError) as refusal:
        load(tmp_path, TEXT.replace(old, new))
    assert "orchestrate.toml" in refusal.value.cause
    assert words in str(refusal.value)


KNOWN_KEYS = """hosts models groups deploy images fleet version local ssh source size shape batch
base to path calib preprocessing mean tactic_sources name slots"""
KEYS = st.sampled_from([*KNOWN_KEYS.split(), "a", "", "[", "float"])
VALUES = st.recursive(
    st.one_of(st.booleans(), st.integers(), st.floats(), st.text(max_size=6), st.just("x=1:2")),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)
TABLE = st.dictionaries(KEYS, VALUES, max_size=2)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.sampled_from(["hosts", "models", "groups", "images", "deploy"]), TABLE, TABLE)
def test_any_document_gives_a_config_or_a_clear_error(section, table, rest):
    table = {"source": "m", **table} if section == "models" else table
    document = {section: [table] if section == "deploy" else {"a": table}}
    for values in (document, rest):
        try:
            assert parse_config(values, Path("/o.toml")).path == Path("/o.toml")
        except InputError as error:
            assert "o.toml" in error.cause  # noqa: PT017


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("\n" + "a." * 100_000 + "a = 1", ":2 has a key of over 16 parts"),
        ("x = { " + '"a b" . ' * 20 + "a = 1 }", ":1 has a key of over 16 parts"),
        ("#" * (5 << 20), "the limit for this kind of file is 4,194,304"),
        ("[images.base]\n" + "".join(f"k{n} = 'a'\n" for n in range(201)), "at most 200"),
        ("[[deploy]]\n" * 10_001, "more than 10,000 models and deploys"),
    ],
    ids=lambda text: text[:20],
)
def test_a_file_past_a_limit_is_refused(tmp_path, text, words):
    (tmp_path / "orchestrate.toml").write_text(text)
    with pytest.raises(InputError, match=words):
        load_config(tmp_path / "orchestrate.toml")
