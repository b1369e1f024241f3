import codecs
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.errors import InputError
from orchestrator.formats.ssd.anchors import FeatureMap, generate_anchors
from orchestrator.formats.ssd.pipeline_config import AnchorSettings, BoxScales, Scoring, read_config
from orchestrator.graph.reference import Reference
from orchestrator.options import Size
from tests.support.data import needs_data
from tests.support.ssd import (
    CONFIGS,
    EXPECTED,
    TRAINED,
    TRAINED_CONFIG,
    Draft,
    feed_of,
    load_ssd,
    stock_bytes,
)

# Classes with the background, the smallest scale, and the score threshold.
REAL = {
    "ssd_mobilenet_v1_coco.config": (91, 0.2, 1e-8),
    "ssd_mobilenet_v1_coco_2018_01_28.pipeline.config": (91, 0.2, 0.3),
    "ssd_mobilenet_v2_coco.config": (91, 0.2, 1e-8),
    "ssd_inception_v2_coco.config": (91, 0.2, 1e-8),
    "ssdlite_mobilenet_v2_coco.config": (91, 0.2, 1e-8),
    "ssd_mobilenet_v2_egohands.config": (2, 0.05, 1e-8),
}
SAVED_AS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "tabs": lambda text: text.replace("  ", "\t").encode(),
    "comments": lambda text: text.replace("\n", " # größe: 1 } 尺寸\n").encode(),
}


def write_config(folder, old="", new="", name="pets.config"):
    assert old in TRAINED_CONFIG
    (folder / name).write_text(TRAINED_CONFIG.replace(old, new))
    return folder / name


@needs_data
@pytest.mark.parametrize("name", REAL)
def test_real_configs_are_read_however_they_were_saved(name, tmp_path):
    config = read_config(CONFIGS / name)
    assert (config.classes, config.anchors.scales[0], config.suppression.score_threshold) == REAL[
        name
    ]
    assert config.anchors.aspect_ratios == (1, 2, 0.5, 3, 0.3333)
    assert (config.size, config.box_scales) == (Size(300, 300), BoxScales(10, 10, 5, 5))
    assert config.scoring == Scoring("sigmoid")
    for form, encode in SAVED_AS.items():
        path = tmp_path / f"modèle {form}.config"
        path.write_bytes(encode(config.path.read_text()))
        assert read_config(path) == replace(config, path=path)


@needs_data
@pytest.mark.parametrize("name", REAL)
def test_the_stock_graph_agrees_with_the_coco_configs_only(name, tmp_path):
    (tmp_path / "stock.pb").write_bytes(stock_bytes())
    model = load_ssd(tmp_path / "stock.pb", pipeline_config=CONFIGS / name)
    if "coco" in name:
        assert model.describe()["nms"]["score_threshold"] == 0.3  # The graph's, not the config's.
    else:
        with pytest.raises(InputError, match="the graph has 91, and the config 2"):
            model.describe()


@needs_data
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("classes: 3", "classes: 4", "classes, with the background: the graph has 4, .* 5"),
        ("width: 256", "width: 320", "input size: the graph has 256, and the config 320x256"),
        ("y_scale: 10", "y_scale: 8", "box scales: the graph has y 10, .* config y 8"),
        ("SIGMOID", "SOFTMAX", "score function: the graph has sigmoid, and the config softmax"),
        ("min_scale: 0.2", "min_scale: 0.05", r"anchors: anchor 1 is \[-0.0395, "),
        ("num_layers: 5", "num_layers: 6", r"anchors: its maps have \[3, 6, 6, 6, 6\]"),
        (", 0.3333", "", r"settings give \[3, 5, 5, 5, 5\]"),
    ],
)
def test_a_contradiction_names_both_files_and_both_values(tmp_path, old, new, message):
    model = load_ssd(TRAINED, pipeline_config=write_config(tmp_path, old, new))
    with pytest.raises(InputError, match=rf"dog\.pb and .*pets\.config disagree on .*{message}"):
        model.describe()


@needs_data
def test_a_config_beside_the_graph_supplies_what_the_graph_lacks(tmp_path):
    path = Draft().without("Postprocessor", "MultipleGridAnchorGenerator").save(tmp_path)
    with pytest.raises(InputError, match="neither the graph nor a pipeline config gives"):
        load_ssd(path).describe()

    config = write_config(tmp_path, name="pipeline.config")
    cut = load_ssd(path)
    assert cut.files == {"graph": path, "pipeline_config": config}
    feed = feed_of(np.load(EXPECTED)["image_rgb_uint8"])
    rows, expected = (Reference(m.reference())(feed)["NMS"] for m in (cut, load_ssd(TRAINED)))
    np.testing.assert_allclose(rows, expected, atol=1e-5)


@needs_data
def test_a_plain_pipeline_config_beside_several_graphs_belongs_to_none(tmp_path):
    path = Draft().save(tmp_path)
    (tmp_path / "other.pb").touch()
    write_config(tmp_path, name="pipeline.config")
    assert "pipeline_config" not in load_ssd(path).files
    assert write_config(tmp_path) == load_ssd(path).files["pipeline_config"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("ssd {", "faster_rcnn {", "has no `model { ssd"),
        ("num_classes: 3", "num_classes: many", "config:3: `num_classes` must be a whole number"),
        ("height: 256", "height: 99999", "config:4: height and width can be 16384 at most"),
        ("y_scale: 10.0", "y_scale: 0", "config:5: each scale of the box coder"),
        ("min_scale", "min_scael", "config:7: the parameter `min_scael`"),
        ("num_layers: 5", "num_layers: 999999999", "config:7: num_layers must be from 2 to 32"),
        ("[1, 2,", "[-1, 2,", "config:7: .* must be positive"),
        ("num_layers: 5", "height_stride: 8", "config:7: each height_stride needs"),
        ("iou_threshold: 0.6", "max_total_detections: 5000", "config:10: .* from 1 to 3840"),
        ("SIGMOID", "TANH", "config:11: `score_converter` cannot be 'TANH'"),
    ],
)
def test_a_bad_config_names_its_line(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        read_config(write_config(tmp_path, old, new))


def test_strides_and_offsets_are_pixels_and_scales_follow_the_shorter_side():
    recipe = AnchorSettings((0.5,), (1,), 0, False, strides=((10, 40),), offsets=((20, 100),))
    anchors = generate_anchors(recipe, [FeatureMap(1, 2, 1)], Size(200, 100))
    np.testing.assert_allclose(anchors, [[-0.05, 0.375, 0.45, 0.625], [-0.05, 0.575, 0.45, 0.825]])


WORDS = TRAINED_CONFIG.split()
STRANGERS = st.sampled_from([*WORDS, "0", "-1", "1e38", "nan", "scales:", "[]", '"']) | st.text()


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.dictionaries(st.integers(0, len(WORDS) - 1), STRANGERS, max_size=3))
def test_any_config_gives_a_result_or_a_clear_error(tmp_path_factory, changes):
    path = tmp_path_factory.getbasetemp() / "mutated.config"
    path.write_text(" ".join(changes.get(i, word) for i, word in enumerate(WORDS)))
    with suppress(InputError):
        assert read_config(path).classes >= 2
