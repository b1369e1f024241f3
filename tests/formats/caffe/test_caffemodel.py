"""Weights files, encoded here by hand so that the reader's schema is not its own witness."""

from contextlib import suppress

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from orchestrator.errors import InputError
from orchestrator.formats.caffe.caffemodel import read_blobs
from orchestrator.formats.caffe.network import read_network
from orchestrator.formats.prototxt import read_prototxt
from orchestrator.graph.graph import PROTOBUF_LIMIT
from tests.support.caffe import declare_input, layer
from tests.support.caffe_layers import opencv_output

DENSE = layer("InnerProduct", "inner_product_param { num_output: 2 }")
MATRIX, BIAS = np.arange(6.0).reshape(2, 3), np.array([0.5, -1])
LAYER, V1_LAYER = b"\xa2\x06", b"\x12"


def field(tag, content):
    assert len(content) < 128
    return tag + bytes([len(content)]) + content


def blob(values, shape=None):
    dims = field(b"\x0a", bytes(shape or values.shape))
    return field(b"\x3a", dims) + field(b"\x2a", values.astype("<f4").tobytes())


def legacy_blob(values, tag=b"\x2a", dtype="<f4"):
    num, channels, height, width = (1,) * (4 - values.ndim) + values.shape
    dims = bytes([0x08, num, 0x10, channels, 0x18, height, 0x20, width])
    return dims + field(tag, values.astype(dtype).tobytes())


def stored(*blobs, name=b"InnerProduct-out"):
    return field(LAYER, field(b"\x0a", name) + b"".join(field(b"\x3a", b) for b in blobs))


WHOLE = stored(blob(MATRIX), blob(BIAS))


@pytest.fixture
def read(tmp_path):
    def read(content, text=DENSE):
        prototxt = tmp_path / "net.prototxt"
        prototxt.write_text(declare_input(1, 3) + text)
        if content is not None:
            (tmp_path / "net.caffemodel").write_bytes(content)
        (arrays,) = read_blobs(
            tmp_path / "net.caffemodel", read_network(read_prototxt(prototxt))
        ).values()
        return [array.tolist() for array in arrays]

    return read


def test_v1_layers_are_read_as_opencv_reads_them(read, tmp_path):
    blobs = b"".join(field(b"\x32", legacy_blob(values)) for values in (MATRIX, BIAS))
    content = field(V1_LAYER, field(b"\x22", b"InnerProduct-out") + b"\x28\x0e" + blobs)
    assert read(content) == [MATRIX.tolist(), BIAS.tolist()]
    sums = opencv_output(tmp_path / "net.prototxt", np.ones((1, 3), np.float32))
    assert sums.tolist() == [[3.5, 11]]


def test_doubles_are_read_and_training_layers_are_left(read):
    blobs = (legacy_blob(values, b"\x42", "<f8") for values in (MATRIX, BIAS))
    content = stored(blob(BIAS * np.nan), name=b"loss") + stored(*blobs)
    assert read(content) == [MATRIX.tolist(), BIAS.tolist()]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (WHOLE[:-3], "cut short or damaged"),
        (WHOLE + b"\xff" * 4, "cut short or damaged"),
        (b"", r"net\.prototxt:2\) needs 2 blobs of weights, but .* has 0"),
        (stored(blob(MATRIX)), "needs 2 blobs of weights, but .* has 1"),
        (stored(blob(MATRIX.T), blob(BIAS)), "is 3x2, not 2x3"),
        (stored(blob(np.ones(5), (2, 3)), blob(BIAS)), "has 5 values, not 6"),
        (stored(blob(np.ones(7), (2, 3)), blob(BIAS)), "has 7 values, not 6"),
        (stored(blob(MATRIX), blob(BIAS * np.nan)), "'InnerProduct-out'.* holds NaN"),
        (stored(blob(MATRIX), legacy_blob(BIAS * 1e300, b"\x42", "<f8")), "NaN or infinity"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
    ],
    ids=range(10),
)
def test_weights_that_do_not_fit_are_refused(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_a_batch_norms_sums_are_divided_by_their_count(read):
    def batch_norm(variance, count):
        blobs = (blob(np.array(values)) for values in ([2, 4, 6], [variance] * 3, [count]))
        return read(stored(*blobs, name=b"BatchNorm-out"), layer("BatchNorm"))

    assert batch_norm(8, 2) == [[1, 2, 3], [4] * 3, [1]]
    assert batch_norm(8, 0) == [[0] * 3, [0] * 3, [1]]
    with pytest.raises(InputError, match="variance below zero"):
        batch_norm(-8, 2)


def test_a_file_past_the_limit_is_refused_unread(read, tmp_path):
    with (tmp_path / "net.caffemodel").open("wb") as sparse:
        sparse.truncate(PROTOBUF_LIMIT + 1)
    with pytest.raises(InputError, match="at most"):
        read(None)


@settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.integers(0, len(WHOLE)), st.binary(max_size=8), st.integers(0, len(WHOLE)))
def test_any_damage_gives_finite_weights_or_a_clear_error(read, start, patch, length):
    with suppress(InputError):
        matrix, bias = read(WHOLE[:start] + patch + WHOLE[start + length :])
        assert np.isfinite(np.dot(bias, matrix)).all()
