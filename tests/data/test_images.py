import os
import struct

import cv2
import numpy as np
import pytest

from orchestrator.data.batches import Batcher
from orchestrator.data.files import list_images
from orchestrator.data.preprocessing import load_image, normalise
from orchestrator.errors import InputError
from orchestrator.heads import head_for
from orchestrator.options import Preprocessing, Size

BLUE_GREEN_RED = np.full((4, 8, 3), (10, 20, 30), np.uint8)
# An APP1 segment whose only tag is Orientation = 6: turn a quarter clockwise to view.
TURN = bytes.fromhex("ffe100224578696600004d4d002a00000008000101120003000000010006000000000000")


def write(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(cv2.imencode(path.suffix.lower(), pixels)[1].tobytes())
    return path


@pytest.mark.parametrize(
    ("pixels", "colour"),
    [
        (BLUE_GREEN_RED, [30, 20, 10]),
        (np.dstack([BLUE_GREEN_RED, np.full((4, 8), 9, np.uint8)]), [30, 20, 10]),
        (BLUE_GREEN_RED.astype(np.uint16) * 257, [30, 20, 10]),
        (BLUE_GREEN_RED[..., 1], [20, 20, 20]),
    ],
    ids=["rgb", "rgba", "16-bit", "grey"],
)
def test_every_kind_of_png_gives_eight_bit_rgb(tmp_path, pixels, colour):
    picture = load_image(write(tmp_path / "é à.PNG", pixels), Preprocessing(), (1, 3, 2, 2))
    assert picture.pixels[:, 0, 0].tolist() == colour


def test_exif_rotation_is_applied(tmp_path):
    left_half_white = np.repeat([[255] * 16 + [0] * 16], 16, axis=0).astype(np.uint8)
    path = write(tmp_path / "a.jpg", left_half_white)
    path.write_bytes(path.read_bytes()[:2] + TURN + path.read_bytes()[2:])
    pixels = load_image(path, Preprocessing(), (1, 1, 2, 2)).pixels[0]
    assert (pixels > 127).tolist() == [[True, True], [False, False]]


def test_letterbox_crop_and_normalisation(tmp_path):
    path = write(tmp_path / "a.png", BLUE_GREEN_RED)
    boxed = Batcher("x", (1, 3, 4, 4), "float32", Preprocessing(resize="letterbox", color="bgr"))
    assert boxed.load(path).pixels[0, :, 0].tolist() == [127, 10, 10, 127]
    assert boxed.placement(path) == (0, 0.25, 1, 0.5)
    crop = Preprocessing(resize="crop", crop_fraction=0.5, axes="nhwc", mean=(10, 0, 0), scale=0.5)
    cropped = Batcher("x", (1, 4, 4, 3), "float32", crop)
    assert cropped.placement(path) == (-1.5, -0.5, 4, 2)
    assert normalise(cropped.load(path).pixels, crop)[3, 3].tolist() == [10, 10, 5]


def test_folders_may_hold_strays(tmp_path):
    for name in ("b.JPG", "a/c.png", ".hidden/d.png", "._b.jpg"):
        write(tmp_path / name, BLUE_GREEN_RED)
    (tmp_path / "Thumbs.db").touch()
    assert list_images(tmp_path) == [tmp_path / "a/c.png", tmp_path / "b.JPG"]
    (tmp_path / "b.JPG").write_bytes(b"")
    with pytest.raises(InputError, match=r"b\.JPG is not a readable picture"):
        load_image(tmp_path / "b.JPG", Preprocessing(), (1, 3, 2, 2))


@pytest.mark.parametrize(
    ("layout", "output"),
    [
        ("darknet", [[0.1, 0.2, 0.2, 0.4, 0.9, 1, 0.5], [0.11, 0.2, 0.2, 0.4, 0.8, 1, 0.5]]),
        ("yolov5", [[20, 20, 20, 20, 0.9, 0.1, 0.5], [21, 20, 20, 20, 0.8, 0.1, 0.5]]),
        ("yolov8", np.transpose([[20, 20, 20, 20, 0.1, 0.45], [70, 20, 20, 20, 0.2, 0.1]])),
        ("ssd", [[0, 1, 0.45, 0.1, 0.2, 0.3, 0.6], [0, -1, 0, 0, 0, 0, 0]]),
    ],
)
def test_each_layout_gives_the_same_detection(layout, output):
    found = head_for(layout).detect({"y": np.array(output)}, Size(100, 50))
    np.testing.assert_allclose(found.boxes, [[0.1, 0.2, 0.3, 0.6]], atol=1e-6)
    assert (found.classes.tolist(), found.scores.tolist()) == ([1], [pytest.approx(0.45)])


def test_linked_folders_are_entered_once_and_pipes_are_not_pictures(tmp_path):
    write(tmp_path / "elsewhere/a.png", BLUE_GREEN_RED)
    (folder := tmp_path / "calib").mkdir()
    (folder / "day-1").symlink_to("../elsewhere")
    (folder / "loop").symlink_to(".")
    os.mkfifo(folder / "pipe.jpg")
    assert list_images(folder) == [folder / "day-1/a.png"]


@pytest.mark.parametrize(("suffix", "form"), [(".png", ">II"), (".jpg", ">HH")])
def test_a_huge_picture_is_refused_by_its_header(tmp_path, suffix, form):
    path = write(tmp_path / f"a{suffix}", np.zeros((37, 37), np.uint8))
    small, huge = struct.pack(form, 37, 37), struct.pack(form, 30000, 30000)
    path.write_bytes(path.read_bytes().replace(small, huge, 1))
    with pytest.raises(InputError, match="over 128,000,000 pixels"):
        load_image(path, Preprocessing(), (1, 3, 2, 2))


def test_a_sliver_is_not_enlarged_for_cropping(tmp_path):
    path = write(tmp_path / "a.png", np.zeros((1, 30000), np.uint8))
    with pytest.raises(InputError, match="too long and thin"):
        load_image(path, Preprocessing(resize="crop"), (1, 3, 224, 224))


def test_yoloxs_padding_is_below_and_its_sides_are_truncated(tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), np.zeros((424, 640, 3), np.uint8))
    image = load_image(tmp_path / "a.png", Preprocessing(resize="pad", fill=114), (1, 3, 416, 416))
    assert image.pixels[0, :, 0].tolist() == [0] * 275 + [114] * 141
