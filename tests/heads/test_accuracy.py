import numpy as np
import pytest

from orchestrate_runtime.detections import Detections
from orchestrator.heads import head_for
from orchestrator.heads.detections import GroundTruth
from orchestrator.heads.metrics import average_precision
from orchestrator.options import Size

SIZE = Size(100, 100)


def noisy_detector():
    """Thirty pictures with misses, doubles, wrong classes and crowds."""
    random = np.random.RandomState(0)  # Its stream never changes.
    found, truths = [], []
    for _ in range(30):
        count = random.randint(8)
        corners = random.uniform(0, 0.6, (count, 2))
        boxes = np.hstack([corners, corners + random.uniform(0.1, 0.4, (count, 2))])
        classes = random.randint(4, size=count)
        truths.append(GroundTruth(boxes, classes, np.zeros(count, bool), random.rand(count) < 0.15))
        seen = random.randint(max(count, 1), size=count * 3 // 2)
        guesses = np.where(random.rand(len(seen)) < 0.15, 1, classes[seen])
        moved = boxes[seen] + random.normal(0, 0.02, (len(seen), 4))
        found.append(Detections(moved, np.sort(random.rand(len(seen)))[::-1], guesses))
    return found, truths


def test_average_precision_is_that_of_pycocotools():
    by_threshold = average_precision(*noisy_detector())
    assert by_threshold[0] == pytest.approx(50.2777476, abs=1e-6)
    assert by_threshold.mean() == pytest.approx(30.0766871, abs=1e-6)


def rows(*boxes):
    """darknet's output for boxes given as (left, score)."""
    return {"y": np.array([[x, 0, 0.1, 0.1, score, 0, 1] for x, score in boxes], np.float32)}


@pytest.mark.parametrize(
    ("int8", "drop"),
    [
        (rows((0, 0.8), (0.2, 0.25), (0.4, 0.35)), 0),
        (rows((0, 0.9), (0.2, 0), (0.4, 0.2)), 49.5),
        (rows((0, 0.9), (0.2, 0.5), (0.7, 0.95)), 33.3),
        (rows((0, np.nan), (np.inf, 0.5), (0.4, 0)), 100),
    ],
    ids=["scores cross the threshold", "one is lost", "one is invented", "not finite"],
)
def test_agreement_with_fp32(int8, drop):
    fp32 = rows((0, 0.9), (0.2, 0.35), (0.4, 0.25))
    accuracy = head_for("darknet").score([(fp32, int8)], SIZE)
    assert (accuracy.fp32, accuracy.drop) == (100, pytest.approx(drop, abs=0.1))


def test_an_empty_reference_measures_nothing():
    assert head_for("darknet").score([(rows((0, 0.2)), rows((0, 0.2)))], SIZE) is None


def test_classifiers_are_judged_on_their_first_choice():
    scores = [{"y": row} for row in np.eye(4)]
    pairs = zip(scores, [*scores[:3], scores[0]], strict=True)
    assert head_for("classes").score(pairs, SIZE).drop == 25


@pytest.mark.parametrize(("offset", "drop"), [(0, 0), (0.1, 1), (np.nan, 100)])
def test_other_outputs_are_judged_on_the_worst_ones_variance(offset, drop):
    exact = np.array([4.0, 6.0])
    pair = {"a": exact, "b": exact}, {"a": exact, "b": exact + offset}
    assert head_for(None).score([pair], SIZE).drop == drop
