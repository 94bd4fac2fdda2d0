import operator

import numpy as np
import pytest
from onnx import numpy_helper

import onnxjit
from onnxjit.base.errors import InvalidArgument, InvalidGraph
from tests.support import assert_close, assert_like_onnxruntime, node_model, run_op

ML = "ai.onnx.ml"
COMPARISONS = [operator.le, operator.lt, operator.ge, operator.gt, operator.eq, operator.ne]
MEMBER = 6
NUMBERS = [-np.inf, -2.5, -1e-40, -0.0, 0.0, 1e-40, 0.1, 1.0, 2.0, 3e38, np.inf]


class RandomTrees:
    """Trees as nested tuples, with a plain walk as the reference."""

    def __init__(self, count, depth, targets, dtype, *, modes=range(7), features=4, chain=False):
        self.random = np.random.default_rng(count + depth)
        self.targets, self.dtype, self.modes, self.features = targets, dtype, modes, features
        self.splits, self.leaves = [], []
        self.roots = [self._split(depth, chain)[1] for _ in range(count)]

    def _numbers(self, size):
        return self.random.choice(NUMBERS, size).astype(self.dtype)

    def _child(self, depth, chain):
        if depth and (chain or self.random.random() < 0.8):
            return self._split(depth, chain)
        self.leaves.append((int(self.random.integers(self.targets)), self.random.integers(-9, 9)))
        return 1, len(self.leaves) - 1

    def _split(self, depth, chain):
        children = [self._child(depth - 1, chain), self._child(0 if chain else depth - 1, chain)]
        feature, nan_is_true = self.random.integers([self.features, 2]).tolist()
        mode = self.random.choice(self.modes)
        values = self._numbers(self.random.integers(1, 6) if mode == MEMBER else 1)
        self.splits.append((feature, mode, values, nan_is_true, *children[0], *children[1]))
        return 0, len(self.splits) - 1

    def attributes(self):
        features, modes, values, nan, true_leaf, true, false_leaf, false = zip(
            *self.splits, strict=True
        )
        sets = [
            v
            for mode, each in zip(modes, values, strict=True)
            if mode == MEMBER
            for v in (*each, np.nan)
        ]
        return {
            "n_targets": self.targets,
            "tree_roots": self.roots,
            "nodes_featureids": features,
            "nodes_modes": numpy_helper.from_array(np.uint8(modes)),
            "nodes_splits": numpy_helper.from_array(self.dtype([each[0] for each in values])),
            "nodes_missing_value_tracks_true": nan,
            "nodes_truenodeids": true,
            "nodes_trueleafs": true_leaf,
            "nodes_falsenodeids": false,
            "nodes_falseleafs": false_leaf,
            "membership_values": numpy_helper.from_array(self.dtype(sets)),
            "leaf_targetids": [target for target, _ in self.leaves],
            "leaf_weights": numpy_helper.from_array(self.dtype([w for _, w in self.leaves])),
        }

    def rows(self, count):
        shape = (count, self.features)
        return np.where(self.random.random(shape) < 0.1, np.nan, self._numbers(shape))

    def _walk(self, place, row):
        is_leaf = False
        while not is_leaf:
            feature, mode, values, nan_is_true, *children = self.splits[place]
            x = row[feature]
            holds = x in values if mode == MEMBER else COMPARISONS[mode](x, values[0])
            is_leaf, place = (
                children[:2] if (nan_is_true if np.isnan(x) else holds) else children[2:]
            )
        return self.leaves[place]

    def predict(self, rows, aggregate):
        combine = [lambda votes: sum(votes) / len(self.roots), sum, min, max][aggregate]
        result = np.zeros((len(rows), self.targets), self.dtype)
        for row, scores in zip(rows, result, strict=True):
            votes = [self._walk(root, row) for root in self.roots]
            for target in {target for target, _ in votes}:
                scores[target] = combine([weight for owner, weight in votes if owner == target])
        return result


def check_random_trees(trees, aggregate=1):
    attributes = {**trees.attributes(), "aggregate_function": aggregate}
    model, _ = node_model("TreeEnsemble", trees.rows(1), domain=ML, dynamic=True, **attributes)
    session = onnxjit.InferenceSession(model)
    for count in (333, 1, 0, 13):
        rows = trees.rows(count)
        assert_close(session.run(None, {"x0": rows})[0], trees.predict(rows, aggregate), 1e-6)


@pytest.mark.parametrize("aggregate", range(4))
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_kind_of_split_on_special_values(dtype, aggregate):
    check_random_trees(RandomTrees(11, 4, 3, dtype), aggregate)


@pytest.mark.parametrize(
    "count, depth, targets, options",
    [
        (1, 1, 1, {}),
        (23, 3, 1, {"modes": [0]}),
        (3, 60, 2, {"chain": True, "modes": [0, 5, 5, 5]}),
        (12, 15, 2, {"chain": True, "modes": [0]}),
        (5, 5, 40, {"features": 5000}),
        (4, 11, 1, {"features": 700, "modes": [1, 3]}),
    ],
)
def test_shapes_of_forest(target, count, depth, targets, options):
    check_random_trees(RandomTrees(count, depth, targets, np.float32, **options))


class ContinuousTrees(RandomTrees):
    def _numbers(self, size):
        return self.random.standard_normal(size).astype(self.dtype)


@pytest.mark.parametrize(
    "trees, lane",
    [
        (lambda: RandomTrees(9, 6, 20, np.float32, modes=[0, 3, 4]), "int8"),
        (lambda: ContinuousTrees(45, 5, 1, np.float64, modes=[0], features=1), "int16"),
    ],
)
def test_swept_rows_get_the_votes_that_walks_find(target, trees, lane, tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXJIT_DUMP", str(tmp_path))
    check_random_trees(trees())
    kernels = "".join(path.read_text() for path in tmp_path.glob("*/4-kernels.txt"))
    assert target != "avx512" or f"Sweep(lane={lane}," in kernels


STUMP = {
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_featureids": [1, 0, 0],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_values": [0.5, 0.0, 0.0],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
}
ROWS = np.float32([[9, 0], [9, 1]])


def votes(prefix, nodes, ids, weights):
    values = ([0] * len(nodes), nodes, ids, [float(weight) for weight in weights])
    names = ("treeids", "nodeids", "ids", "weights")
    return {f"{prefix}_{name}": value for name, value in zip(names, values, strict=True)}


def run_stump(x=ROWS, **changes):
    attributes = {**STUMP, "n_targets": 1, **votes("target", [1, 2], [0, 0], [10, 20]), **changes}
    return run_op("TreeEnsembleRegressor", x, domain=ML, opset=3, **attributes)


@pytest.mark.parametrize(
    "mode, threshold, x, expected",
    [
        ("LEQ", 0.1, np.float32([0.1, 0.099999994]), [20, 10]),
        ("GTE", 0.7, np.float32([0.7, 0.70000005]), [20, 10]),
        ("EQ", 0.1, np.float32([0.1, 0]), [20, 20]),
        ("EQ", 0.1, np.float64([0.1, 0]), [10, 20]),
        ("LT", 1e300, np.float32([3e38, np.inf]), [10, 20]),
        ("GT", -1e300, np.float32([-3e38, -np.inf]), [10, 20]),
        ("LEQ", 2**24, np.int32([2**24, 2**24 + 1]), [10, 20]),
        ("LEQ", np.nan, np.float32([-np.inf, np.inf]), [20, 20]),
        ("GT", np.nan, np.float32([-np.inf, np.inf]), [20, 20]),
        ("NEQ", np.nan, np.float32([0, np.nan]), [10, 20]),
    ],
)
def test_thresholds_are_compared_exactly(mode, threshold, x, expected):
    y = run_stump(
        np.column_stack([x, x]),
        nodes_modes=[f"BRANCH_{mode}", "LEAF", "LEAF"],
        nodes_values=None,
        nodes_values_as_tensor=numpy_helper.from_array(np.float64([threshold, 0, 0])),
    )
    assert y.ravel().tolist() == expected


@pytest.mark.parametrize(
    "changes, expected",
    [
        ({"nodes_nodeids": [7, 2, 1], "nodes_truenodeids": [2, 0, 0]}, [20, 20]),
        ({"nodes_modes": ["LEAF"] * 3, **votes("target", [0], [0], [4])}, [4, 4]),
        (votes("target", [0, 1, 1], [0, 0, 0], [100, 1, 2]), [3, 0]),
        ({"n_targets": 2, "base_values": [1.0, 2.0]}, [11, 2, 21, 2]),
        ({name: values[::-1] for name, values in STUMP.items()}, [10, 20]),
    ],
    ids=[
        "shared child",
        "only a leaf",
        "repeated and missing votes",
        "base without votes",
        "root last",
    ],
)
def test_unusual_trees(changes, expected):
    assert run_stump(**changes).ravel().tolist() == expected


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize("targets", [3, 37])
def test_leaves_with_several_votes(target, aggregate, targets):
    model, _ = node_model(
        "TreeEnsembleRegressor",
        ROWS,
        domain=ML,
        opset=1,
        dynamic=True,
        n_targets=targets,
        aggregate_function=aggregate,
        **STUMP,
        **votes("target", [1, 1, 2, 2], [0, targets - 1, 0, 1], [1, -2, 3, 4]),
    )
    assert_like_onnxruntime(model, {"x0": ROWS}, {"x0": np.tile(ROWS, (16, 1))})


@pytest.mark.parametrize(
    "ids, weights, transform, labels, second",
    [
        ([0, 0], [0.25, 0.75], "NONE", [5, 8], [0.25, 0.75]),
        ([1, 1], [-1, 0.25], "NONE", [5, 8], [-1, 0.25]),
        ([0, 0], [-1, 1], "LOGISTIC", [5, 8], [0.26894142, 0.73105858]),
        ([0, 0], [0.25, 1], "LOGISTIC", [8, 8], [0.5621765, 0.73105858]),
        ([1, 0], [1, 1], "NONE", [8, 5], [1, 0]),
    ],
)
def test_binary_classifier(ids, weights, transform, labels, second):
    label, scores = run_op(
        "TreeEnsembleClassifier",
        ROWS,
        domain=ML,
        opset=3,
        outputs=2,
        classlabels_int64s=[5, 8],
        post_transform=transform,
        **STUMP,
        **votes("class", [1, 2], ids, weights),
    )
    assert label.tolist() == labels
    assert_close(scores[:, 1], np.float32(second))


def test_string_labels_leave_the_trees_compiled():
    attributes = {**STUMP, **votes("class", [1, 2], [2, 0], [1, 1])}
    model, feeds = node_model(
        "TreeEnsembleClassifier",
        ROWS,
        domain=ML,
        outputs=2,
        classlabels_strings=[*"abc"],
        **attributes,
    )
    session = onnxjit.InferenceSession(model)
    assert session.run(None, feeds)[0].tolist() == ["c", "a"]
    modes = {placement.op_type: placement.mode for placement in session.get_placement()}
    assert modes == {"TreeEnsembleClassifier": "compiled", "CategoryMapper": "host"}


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "cycle"),
        ({"nodes_modes": ["BRANCH_LT", "BRANCH_LT", "LEAF"]}, "cycle"),
        ({"nodes_falsenodeids": [3, 0, 0]}, "tree 0 has no node 3"),
        ({"nodes_falsenodeids": [-1, 0, 0]}, "-1"),
        ({"nodes_nodeids": [0, 1, 1]}, "same tree id and node id"),
        ({"nodes_featureids": [-1, 0, 0]}, "nodes_featureids holds -1"),
        ({"nodes_featureids": [0, 0]}, "nodes_featureids has 2 values"),
        ({"nodes_modes": ["BRANCH", "LEAF", "LEAF"]}, "'BRANCH'"),
        ({"target_ids": [0, 1]}, "target_ids holds 1"),
        ({"target_nodeids": [1, 5]}, "no node 5"),
        ({"target_weights": [1.0]}, "target_weights has 1"),
        ({"base_values": [1.0, 2.0]}, "base_values has 2"),
        ({"aggregate_function": "MEDIAN"}, "MEDIAN"),
    ],
)
def test_broken_trees_are_refused(changes, message):
    with pytest.raises(InvalidGraph, match=message):
        run_stump(**changes)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"tree_roots": [1]}, "tree_roots holds 1"),
        ({"nodes_truenodeids": [2]}, "child leaves holds 2"),
        ({"nodes_truenodeids": [1], "nodes_trueleafs": [0]}, "child nodes holds 1"),
        ({"nodes_truenodeids": [0], "nodes_trueleafs": [0]}, "cycle"),
        ({"nodes_modes": numpy_helper.from_array(np.uint8([MEMBER]))}, "0 sets for 1 nodes"),
        ({"leaf_targetids": [0, 1]}, "leaf_targetids holds 1"),
    ],
)
def test_broken_ensembles_are_refused_at_load(changes, message):
    attributes = {**RandomTrees(1, 1, 1, np.float32, modes=[0]).attributes(), **changes}
    model, _ = node_model("TreeEnsemble", ROWS, domain=ML, dynamic=True, **attributes)
    with pytest.raises(InvalidGraph, match=message):
        onnxjit.InferenceSession(model)


def test_too_few_features_are_refused():
    with pytest.raises(InvalidArgument, match="read 2 features"):
        run_stump(ROWS[:, :1])
