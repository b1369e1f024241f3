"""`check` against real parsers: what 8.5.2.2 said on a GPU, and what TensorRT-RTX says here."""

import re
from fnmatch import fnmatch
from pathlib import Path

import pytest
from onnx import defs

from orchestrator.capabilities import capabilities_of
from orchestrator.formats.base import Route
from orchestrator.formats.onnx.fitting import try_fitting
from orchestrator.graph.operators import parser_versions, support_of
from orchestrator.graph.scopes import nodes_within
from orchestrator.text import read_toml
from tests.doubles import importers_of
from tests.support.data import ROOT, needs_data
from tests.support.onnx_models import write_onnx
from tests.support.parser_cases import (
    EXAMPLES,
    ParserCase,
    disagreements,
    example_cases,
    file_cases,
    node_cases,
)
from tests.support.requirements import require_rtx, slow

RECORD = read_toml(Path(__file__).with_name("parser-8.5.2.2.toml"))
VERDICTS = {
    f"{group}/{name}": pair.split("-")
    for group, lists in RECORD["cases"].items()
    for pair, names in lists.items()
    for name in names.split()
}
TENSORRT = capabilities_of(RECORD["version"])
RTX = capabilities_of("1.7.1", rtx=True)
DENIED_ON_PURPOSE = {"NonMaxSuppression", "NonZero", "RoiAlign"}
"""8.5 imports these, but its `supports_operator` says no."""


def standard(names, opset):
    return {name for name in names if defs.has(name, opset)}


def test_the_table_has_the_operators_and_plugins_of_8_5():
    support, operators = support_of(TENSORRT), set(RECORD["operators"].split())
    assert standard(support.operators, 17) == operators | DENIED_ON_PURPOSE
    assert support.plugins - operators == set(RECORD["plugins"].split()) - operators


@pytest.mark.parametrize("version", parser_versions())
def test_the_table_and_the_double_were_derived_apart_and_agree(version):
    ours = standard(support_of(capabilities_of(version)).operators, defs.onnx_opset_version())
    theirs = standard(importers_of(version), defs.onnx_opset_version())
    # The double follows branch 6.0, which lacks these. What is in doubt does not block.
    assert ours - theirs == ({"LSTM", "Sin", "Sinh"} if version == "6.0" else set())
    assert theirs <= ours


@needs_data
def test_8_5_agrees_on_every_shared_file():
    assert disagreements(file_cases(), TENSORRT, VERDICTS) == ([], [])


def test_8_5_agrees_on_the_examples_but_for_three_that_it_should_refuse(tmp_path):
    accepted = ["example/antialias", "example/uint8_transpose", "example/unsigned"]
    assert disagreements(example_cases(tmp_path), TENSORRT, VERDICTS) == ([], accepted)


@slow
def test_8_5_agrees_on_the_node_tests_of_onnx(tmp_path):
    cases = [case for case in node_cases(tmp_path, ["node"]) if case.name in VERDICTS]
    passed, blocked = disagreements(cases, TENSORRT, VERDICTS)
    assert len(cases) > 300
    assert len(passed + blocked) <= 0.1 * len(cases)
    manual = (ROOT / "docs/operators.md").read_text()
    listed = re.findall(r"`([\w*]+)`", manual.partition("### Disagreements")[2])
    for name in passed + blocked:
        assert any(fnmatch(name, f"node/{pattern}") for pattern in listed), name
    imported = {*RECORD["operators"].split(), *DENIED_ON_PURPOSE}
    for case in cases:
        if case.passes_check(TENSORRT):
            sent = nodes_within(case.fitted(TENSORRT).proto.graph)
            assert {node.op_type for node in sent} <= imported, case.name


@pytest.fixture(scope="module")
def rtx():
    """A function that gives a new network and parser, and the builder that they belong to."""
    require_rtx()
    import tensorrt_rtx as trt

    logger = trt.Logger(trt.Logger.INTERNAL_ERROR)
    builder = trt.Builder(logger)

    def new_parser():
        network = builder.create_network(0)
        return builder, network, trt.OnnxParser(network, logger)

    return new_parser


def test_the_table_has_the_operators_of_rtx(rtx):
    _, _, parser = rtx()
    names = standard({schema.name for schema in defs.get_all_schemas()}, RTX.max_opset)
    claimed = set(filter(parser.supports_operator, names))
    assert support_of(RTX).operators & names == claimed - {"NonMaxSuppression", "NonZero"}


@pytest.mark.parametrize(
    "nodes", ["y = NonZero(x)", "s = Transpose<perm=[0,2,1]>(x) y = NonMaxSuppression(x, s, n)"]
)
def test_rtx_cannot_build_two_operators_that_it_claims(rtx, nodes, tmp_path):
    text = f"(float[1,8,4] x) => (int64[?,?] y) {{ {nodes} }}"
    path = write_onnx(tmp_path / "m.onnx", text, n=[4])
    builder, network, parser = rtx()
    is_read, config = parser.parse(path.read_bytes()), builder.create_builder_config()
    assert not (is_read and builder.build_serialized_network(network, config))
    assert not ParserCase("m", path).passes_check(RTX)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_rtx_agrees_on_the_examples(rtx, example, tmp_path):
    graph, refusals = try_fitting(example.write(tmp_path).load().reference(), Route("onnx", RTX))
    _builder, _network, parser = rtx()
    assert parser.parse(graph.to_proto().SerializeToString()) == (not refusals)
