"""Operators on strings, hashes, distances and image files."""

import io
import signal
import sys

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.distance import cdist

from onnxjit.base.errors import Fail, InvalidArgument, InvalidGraph, Unsupported
from tests.support import assert_close, assert_like_onnxruntime, node_model, run_op

CONTRIB = {"domain": "com.microsoft"}
TOKENIZER = {**CONTRIB, "mark": 0, "mincharnum": 1, "pad_value": "#"}


def texts(*values):
    return np.array(values, object)


SENTENCES = texts(["  a bb  ccc ", "señor, 中文 ok?"], ["", "x.y;zz_9\nabab"])


@pytest.mark.parametrize(
    "op_type, inputs, attributes",
    [
        ("StringConcat", [SENTENCES, texts("!", "")], {}),
        ("StringConcat", [np.array("a", object)] * 2, {}),
        ("StringSplit", [SENTENCES[:1]], {"outputs": 2, "delimiter": ", "}),
        ("StringSplit", [SENTENCES[0]], {"outputs": 2}),
        ("StringSplit", [SENTENCES[0]], {"outputs": 2, "maxsplit": 1}),
        ("RegexFullMatch", [texts("é", "e", "٣", "e\n")], {"pattern": r"\w$"}),
        ("RegexFullMatch", [texts("é", "中", "3")], {"pattern": r"\p{Han}|[[:digit:]]"}),
        *[
            ("Tokenizer", [SENTENCES], {**TOKENIZER, **options})
            for options in [
                {"tokenexp": "[a-zA-Z0-9_]+"},
                {"tokenexp": "[^ ]+", "mincharnum": 3, "mark": 1},
                {"tokenexp": r"a|ab|abab|\pL"},
                {"tokenexp": r"\b(\w)\w+\b"},
                {"tokenexp": ".", "mark": 1},
                {"tokenexp": "absent", "mark": 1},
                {"separators": [""]},
                {"separators": [" ", r"\.", r"\?", ";"], "mincharnum": 2},
                {"separators": [r"\s+|文", "(b|bb)"]},
            ]
        ],
        ("MurmurHash3", [SENTENCES], {**CONTRIB, "seed": 7}),
        ("MurmurHash3", [SENTENCES], {**CONTRIB, "positive": 0, "seed": -1}),
        *[
            ("MurmurHash3", [(np.arange(-20, 20) * 10**7).astype(dtype)], {**CONTRIB, "seed": 3})
            for dtype in (np.int32, np.uint32, np.int64, np.float32, np.float64)
        ],
    ],
)
def test_like_onnxruntime(op_type, inputs, attributes):
    assert_like_onnxruntime(*node_model(op_type, *inputs, **attributes))


def test_strings_move_anew_when_the_indices_change():
    model, _ = node_model("Gather", SENTENCES, np.int64([0]), axis=1, dynamic=True)
    calls = [(SENTENCES, [0]), (SENTENCES, [1]), (SENTENCES[::-1], [1]), (SENTENCES[:1], [1, 0])]
    assert_like_onnxruntime(model, *({"x0": x, "x1": np.int64(places)} for x, places in calls))


def test_strings_that_an_operator_adds_are_not_moves():
    assert run_op("Pad", texts("a"), np.int64([1, 0])).tolist() == ["", "a"]


def test_matching_does_not_backtrack():
    """A backtracking engine would not finish these."""
    x = texts("a" * 5000 + "b")
    assert run_op("RegexFullMatch", x, pattern="(a+)+").tolist() == [False]
    assert run_op("Tokenizer", x, tokenexp="(a*)*c", **TOKENIZER).shape == (1, 0)


@pytest.mark.parametrize(
    "x, attributes, expected",
    [
        (texts("Straße", "ÉTÉ"), {"case_change_action": "UPPER"}, ["STRAßE", "ÉTÉ"]),
        (texts(["Ünd", "X"]), {"stopwords": ["üND"], "case_change_action": "LOWER"}, [["x"]]),
        (texts("A", "a"), {"stopwords": ["a"], "is_case_sensitive": 1, "locale": "de_DE"}, ["A"]),
        (texts(["a"]), {"stopwords": ["a"]}, [[""]]),
    ],
)
def test_normalizer(x, attributes, expected):
    assert run_op("StringNormalizer", x, **attributes).tolist() == expected


NGRAMS = {
    "ngram_counts": [0, 3, 9],
    "pool_int64s": [1, 2, 5, 1, 2, 2, 2, 3, 1, 1, 2, 3, 3, 3, 3],
    "ngram_indexes": list(range(8)),
    "weights": [0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 3.5, 4.0],
    "mode": "TF",
    "min_gram_length": 1,
    "max_gram_length": 3,
    "max_skip_count": 0,
}


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
@pytest.mark.parametrize("shortest, longest, skips", [(1, 3, 0), (2, 3, 4), (1, 1, 2), (3, 3, 50)])
def test_ngrams(mode, shortest, longest, skips):
    lengths = {"min_gram_length": shortest, "max_gram_length": longest, "max_skip_count": skips}
    x = np.random.default_rng(0).integers(0, 5, (6, 30))
    model, _ = node_model("TfIdfVectorizer", x, dynamic=True, **{**NGRAMS, **lengths, "mode": mode})
    assert_like_onnxruntime(model, {"x0": x}, {"x0": x[:, :2]}, {"x0": x[:, :0]})


def test_ngram_weights_are_in_the_order_of_the_pool():
    attributes = {**NGRAMS, "mode": "TFIDF", "ngram_indexes": [7, 6, 5, 4, 3, 2, 1, 0]}
    y = run_op("TfIdfVectorizer", np.int32([1, 1, 5]), **attributes)
    assert y.tolist() == [0, 0, 0, 0, 0, 1.5, 0, 1]


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
@pytest.mark.parametrize("dtype, offset", [(np.float32, 1000), (np.float64, 0)])
def test_distances(metric, dtype, offset):
    a, b = np.split((np.random.default_rng(0).normal(size=(30, 9)) + offset).astype(dtype), [7])
    y = run_op("CDist", a, b, metric=metric, dynamic=True, **CONTRIB)
    assert_close(y, cdist(a, b, metric).astype(dtype))


def image_file(pixels, kind="PNG"):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, kind)
    return np.frombuffer(stream.getvalue(), np.uint8)


PIXEL = np.uint8([[[10, 20, 30, 40]]])


@pytest.mark.parametrize(
    "stream, pixel_format, expected",
    [
        (image_file(PIXEL), "BGR", [[[30, 20, 10]]]),
        (image_file(PIXEL[..., 0]), "RGB", [[[10, 10, 10]]]),
        (image_file(np.uint16([[0x1234, 0xFFFF]])), "Grayscale", [[[0x12], [0xFF]]]),
        (image_file(PIXEL)[:40], "RGB", np.empty((0, 0, 3))),
        (image_file(PIXEL, "GIF"), "Grayscale", np.empty((0, 0, 1))),
    ],
    ids=["alpha", "gray", "16 bits", "cut short", "unlisted format"],
)
def test_image_decoder(stream, pixel_format, expected):
    assert_close(run_op("ImageDecoder", stream, pixel_format=pixel_format), np.uint8(expected))


def test_a_time_limit_is_not_taken_for_a_bad_image(monkeypatch):
    def time_out(number, frame):
        raise TimeoutError

    monkeypatch.setattr("PIL.Image.open", lambda *_, **__: signal.raise_signal(signal.SIGUSR1))
    previous = signal.signal(signal.SIGUSR1, time_out)
    try:
        with pytest.raises(TimeoutError):
            run_op("ImageDecoder", np.uint8([0]))
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_a_missing_pillow_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(Unsupported, match=r"onnxjit\[images\]"):
        run_op("ImageDecoder", np.uint8([0]))


@pytest.mark.parametrize(
    "op_type, inputs, attributes, error, message",
    [
        ("StringConcat", [texts("a", "b"), texts("a", "b", "c")], {}, Fail, "broadcast"),
        ("StringSplit", [np.int64([1])], {"outputs": 2}, InvalidGraph, "int64"),
        ("RegexFullMatch", [SENTENCES], {"pattern": r"(a)\1"}, InvalidGraph, "RE2"),
        ("StringNormalizer", [SENTENCES], {}, InvalidArgument, r"\[2, 2\]"),
        ("StringNormalizer", [texts("i")], {"locale": "tr_TR"}, Unsupported, "tr_TR"),
        ("Tokenizer", [SENTENCES], TOKENIZER, InvalidGraph, "tokenexp"),
        ("TfIdfVectorizer", [SENTENCES], NGRAMS, InvalidGraph, "integers"),
        (
            "TfIdfVectorizer",
            [np.int64([1])],
            {**NGRAMS, "ngram_counts": [0, 2, 9]},
            InvalidGraph,
            "do not fit",
        ),
        ("CDist", [np.float32([[1]])] * 2, {**CONTRIB, "metric": "cosine"}, Unsupported, "cosine"),
    ],
)
def test_refusals(op_type, inputs, attributes, error, message):
    with pytest.raises(error, match=message):
        run_op(op_type, *inputs, **attributes)


@pytest.mark.parametrize("pattern", [r"\b\w\w+\b", r"[\d.]+", r"a.", r"\b[^ ]+", r"\w+\b"])
def test_simple_patterns_mean_what_they_do_to_re2(pattern):
    texts = np.array(["añb ab1 a_b\n3.5 é9x a", "ab", "a\n", "12.", "x ٣٣ yz"], object)
    options = {"domain": "com.microsoft", "mark": 0, "mincharnum": 1, "pad_value": "#"}
    # A group changes no match, and sends the pattern to RE2.
    for op_type, name, more in [
        ("Tokenizer", "tokenexp", options),
        ("RegexFullMatch", "pattern", {}),
    ]:
        plain, grouped = (
            run_op(op_type, texts, **{name: p}, **more) for p in (pattern, f"({pattern})")
        )
        assert plain.tolist() == grouped.tolist()


def test_gathering_strings_names_a_bad_index():
    words = np.array([["a", "b", "c"]], object)
    assert run_op("Gather", words, np.array(-1), axis=-1).tolist() == ["c"]
    with pytest.raises(InvalidArgument, match="index 3 is outside an axis of size 3"):
        run_op("Gather", words, np.array([0, 3]), axis=1)
