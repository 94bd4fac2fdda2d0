"""Operators whose results have a size that depends on the data."""

import numpy as np
import pytest

from onnxjit.base.errors import InvalidArgument
from tests.support import assert_like_onnxruntime, node_model, parse, run_op

RANDOM = np.random.default_rng(0)
DIGITS = RANDOM.integers(-1, 2, (9, 2, 30))
WORDS = np.array([["b", "a"], ["a", "c"], ["b", "a"]], object)


@pytest.mark.parametrize(
    "op_type, inputs, options",
    [
        ("NonZero", [DIGITS], {}),
        ("NonZero", [np.float32([np.nan, -0.0, 1])], {}),
        ("NonZero", [np.zeros((2, 0), bool)], {}),
        ("Compress", [DIGITS, np.array([False, True, True])], {"axis": -1}),
        ("Compress", [WORDS, np.arange(9) % 2 == 0], {}),
        ("Unique", [DIGITS], {"outputs": 4, "sorted": 0}),
        ("Unique", [DIGITS[:2].astype(np.float32)], {"outputs": 4, "axis": -1}),
        ("Unique", [WORDS], {"outputs": 4, "axis": 0, "sorted": 0}),
        ("Unique", [WORDS], {}),
    ],
)
def test_agrees_with_onnxruntime(op_type, inputs, options):
    assert_like_onnxruntime(*node_model(op_type, *inputs, **options))


@pytest.mark.parametrize(
    "batch, classes, count, limit, overlap, least_score, centered",
    [
        (2, 3, 40, 5, 0.3, 0.2, 0),
        (1, 1, 700, 1000, 0.1, None, 1),
        (2, 30, 150, 100, 0.2, 0.3, 0),
        (1, 2, 90, 0, 0.5, None, 0),
        (1, 2, 90, 50, 0.0, None, 0),
        (1, 2, 9, 5, 0.5, 2.0, 0),
        (1, 2, 0, 5, 0.5, None, 0),
    ],
)
def test_non_max_suppression(batch, classes, count, limit, overlap, least_score, centered):
    boxes = RANDOM.random((batch, count, 4), np.float32)
    scores = RANDOM.random((batch, classes, count), np.float32).round(2)
    least_score = least_score and np.float32([least_score])
    inputs = boxes, scores, np.array([limit]), np.float32([overlap]), least_score
    everything = range(4 + (least_score is not None))
    for form in ({}, {"dynamic": True, "constants": [2, 3]}, {"constants": everything}):
        built = node_model("NonMaxSuppression", *inputs, center_point_box=centered, **form)
        assert_like_onnxruntime(*built)


def test_suppression_compiles_once_between_other_operators():
    text = """g (float[1, n, 4] boxes, float[1, 2, n] logits, float[1] overlap) => (y) {
        scores = Sigmoid (logits)
        picks = NonMaxSuppression (boxes, scores, limit, overlap)
        y = GatherND (scores, picks)
    }"""

    def feeds(count, overlap=0.2):
        boxes, logits = (RANDOM.random(s, np.float32) for s in [(1, count, 4), (1, 2, count)])
        return {"boxes": boxes, "logits": logits, "overlap": np.float32([overlap])}

    model = parse(text, limit=np.int64([2**63 - 1]))
    session = assert_like_onnxruntime(model, *map(feeds, (50, 7, 300)))
    assert session.compilation_count == 2
    with pytest.raises(InvalidArgument, match="iou_threshold"):
        session.run(None, feeds(7, 1.5))


def test_boxes_must_match_scores():
    boxes, scores = np.zeros((1, 3, 4), np.float32), np.zeros((1, 1, 2), np.float32)
    with pytest.raises(InvalidArgument, match=r"\[1, 3, 4\] and the scores float32\[1, 1, 2\]"):
        run_op("NonMaxSuppression", boxes, scores)
