import contextlib
import struct

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from orchestrator.capabilities import capabilities_of
from orchestrator.errors import Blocked, InputError
from orchestrator.formats.darknet.cfg import MAX_LAYERS
from orchestrator.formats.darknet.model import find, load
from orchestrator.formats.darknet.network import read_network
from orchestrator.options import Options
from tests.support.darknet import TINY_CFG, write_model


def network_of(tmp_path, content):
    path = tmp_path / "a.cfg"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_network(path)


def without_lines(network):
    return [{**vars(layer), "line": 0} for layer in network.layers]


SAME_NETWORK = {
    "crlf": TINY_CFG.replace("\n", "\r\n"),
    "cr": TINY_CFG.replace("\n", "\r"),
    "bom": "\ufeff" + TINY_CFG,
    "utf-16": TINY_CFG.encode("utf-16"),
    "latin-1 comment": b"# r\xe9seau\n" + TINY_CFG.encode(),
    "chinese comment": "; 网络\n" + TINY_CFG,
    "tabs and spaces": TINY_CFG.replace("=", "\t=  ").replace("\n", " \n\t"),
    "no blank lines": TINY_CFG.replace("\n\n", "\n").strip(),
    "comments after numbers": TINY_CFG.replace("=8", "=8 # was 4").replace("=0,1", "=0,1 # a, b"),
    "comment after a section": TINY_CFG.replace("[maxpool]", "[maxpool] # 4x"),
    "aliases": TINY_CFG.replace("[net]", "[network]").replace("[convolutional]", "[conv]"),
    "a repeated key": TINY_CFG.replace("filters=8", "filters=8\nfilters=99"),
    "training keys": TINY_CFG.replace("[net]", "[net]\nbatch=64").replace(
        "[yolo]", "[yolo]\nrandom=1"
    ),
    "switches that are off": TINY_CFG.replace("filters=8", "filters=8\nxnor=0"),
    "no mask": TINY_CFG.replace("mask=0,1\n", ""),
}


@pytest.mark.parametrize("form", SAME_NETWORK)
def test_forms_that_mean_the_same(tmp_path, form):
    expected = without_lines(network_of(tmp_path, TINY_CFG))
    assert without_lines(network_of(tmp_path, SAME_NETWORK[form])) == expected


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        *(
            ("filters=8", f"filters=8\n{key}=1", 9, f"{key} is not supported")
            for key in (
                "share_index",
                "antialiasing",
                "xnor",
                "binary",
                "flipped",
                "cbn",
                "dontload",
            )
        ),
        ("size=4", "size=4\nmaxpool_depth=1", 16, "maxpool_depth is not supported"),
        ("[maxpool]", "[local_avgpool]", 14, "[local_avgpool] is not a supported layer"),
        ("[maxpool]", "[shortcut]\nfrom=-1\nweights_type=per_channel", 16, "weights_type"),
        ("[yolo]", "[Gaussian_yolo]", 31, "[Gaussian_yolo] is not a supported head"),
        ("=leaky", "=leaky # fast", 12, "move the comment"),
        ("=leaky", "=leeky", 12, "Did you mean 'leaky'?"),
        ("filters=8", "filters=eight", 8, "not a number"),
        ("filters=8", "filters=8\ngroups=2", 9, "does not divide"),
        ("pad=1", "dilation=2", 11, "dilated"),
        ("classes=2", "classes=3", 34, "filters=16"),
        ("mask=0,1", "mask=0,2", 32, "anchor that is not among its 2"),
        ("[maxpool]", "[route]\nlayers=-1 # a, b", 15, "stray comma"),
        ("[maxpool]", "[route]\nlayers=0" + ",0" * 32, 15, "more than 32 layers"),
        ("size=4", "size=99999999", 15, "a window of over 1,024"),
        ("size=4", "size=9999999999", 15, "too large"),
        ("[maxpool]", "[route]\nlayers=5", 15, "does not come before it"),
        ("[yolo]", "[route]\nlayers=-1,0\n[yolo]", 32, "joins 4x4 with 14 channels and 32x32"),
        ("num=2", "num=2\n[maxpool]", 36, "reads the output of the [yolo] layer"),
        ("width=64\n", "", 1, "has no width"),
        ("width=64", "width=999999999", 1, "more than TensorRT can hold"),
    ],
)
def test_refusals_name_the_file_line_and_cause(tmp_path, old, new, line, words):
    with pytest.raises(InputError) as refusal:
        network_of(tmp_path, TINY_CFG.replace(old, new, 1))
    assert f"a.cfg:{line}: " in refusal.value.cause
    assert words in str(refusal.value)


def test_too_many_layers_are_refused(tmp_path):
    with pytest.raises(InputError, match="more than 10,000 layers"):
        network_of(tmp_path, TINY_CFG + "[dropout]\n" * MAX_LAYERS)


KEYS = "filters size stride stride_x pad padding dilation groups group_id layers from mask num"
KEYS += " anchors classes activation width channels scale scale_wh scale_x_y new_coords softmax"
KINDS = "net conv maxpool avg route shortcut sam scale_channels upsample reorg reorg3d yolo dropout"
KINDS += " region"
VALUES = st.one_of(
    st.integers(-4, 9).map(str),
    st.sampled_from(["", "-1,-2", "1e999", "9" * 30, "mish", "1,", "#", "0.5", "٣"]),
)
LINES = st.one_of(
    st.sampled_from(KINDS.split()).map("[{}]".format),
    st.builds("{}={}".format, st.sampled_from(KEYS.split()), VALUES),
    st.text(max_size=8),
)


@settings(
    derandomize=True,
    deadline=None,
    max_examples=400,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(st.tuples(st.integers(0, 36), LINES), max_size=5))
def test_any_cfg_gives_a_network_or_a_clear_error(tmp_path, edits):
    lines = TINY_CFG.split("\n")
    for position, line in edits:
        lines.insert(position, line)
    try:
        network = network_of(tmp_path, "\n".join(lines).encode(errors="replace"))
    except InputError as error:
        assert "a.cfg" in error.cause  # noqa: PT017
        assert error.remedy  # noqa: PT017
    else:
        assert all(min(layer.shape) > 0 for layer in network.layers)


def test_an_old_weights_header_is_four_bytes_shorter(tmp_path):
    cfg = write_model(tmp_path)
    new = {name: w.read() for name, w in load(cfg, Options()).reference().weights.items()}
    weights = cfg.with_suffix(".weights")
    weights.write_bytes(struct.pack("<4i", 0, 1, 0, 0) + weights.read_bytes()[20:])
    for name, weight in load(cfg, Options()).reference().weights.items():
        np.testing.assert_array_equal(weight.read(), new[name])


def test_a_name_sets_the_size_and_a_path_never_does(tmp_path):
    write_model(tmp_path / "yolo", "net")
    [named] = find("net-128x96", [tmp_path], Options())
    assert (named.network.input, named.engine.file_name("int8")) == (
        (3, 96, 128),
        "net-int8-128x96.trt",
    )
    by_path = load(write_model(tmp_path, "other-416"), Options())
    assert (by_path.network.input, by_path.engine.file_name()) == ((3, 64, 64), "other-416.trt")


def test_a_sized_cfg_must_agree_with_its_name(tmp_path):
    write_model(tmp_path, "net")
    write_model(tmp_path, "net-416")
    with pytest.raises(InputError, match="width=64 and height=64, but its name says 416"):
        find("net-416", [tmp_path], Options())
    with pytest.raises(InputError, match="--size is 32"):
        find("net-96", [tmp_path], Options(size=32))


@pytest.mark.parametrize(
    ("tensorrt", "asked", "decode"),
    [
        ("5.1.6", None, Blocked),
        ("6.0.1", None, "plugin"),
        ("6.0.1", "graph", Blocked),
        ("7.1.3", None, "graph"),
        ("10.3.0", "plugin", "plugin"),
        ("11.1.0", "plugin", Blocked),
    ],
)
def test_the_decode_suits_the_tensorrt(tmp_path, tensorrt, asked, decode):
    model = load(write_model(tmp_path), Options())
    with pytest.raises(Blocked) if decode is Blocked else contextlib.nullcontext():
        assert model.route(capabilities_of(tensorrt), Options(decode=asked)).decode == decode
