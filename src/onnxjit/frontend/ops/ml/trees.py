"""The three operators that describe ensembles of decision trees."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxjit import ir
from onnxjit.base.dtypes import Array
from onnxjit.base.errors import InvalidGraph
from onnxjit.frontend.ops.ml import common
from onnxjit.frontend.ops.ml.common import ML, Floats, check_count, choose
from onnxjit.frontend.ops.ml.ensemble import Ensemble, Leaves, Mode, Splits, check_range
from onnxjit.frontend.registry import op
from onnxjit.ir import Tensor

Ints = Sequence[int]

_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_LEAF = -1
_MODES = {"LEAF": _LEAF} | {m.name: m.value for m in Mode if m is not Mode.BRANCH_MEMBER}


def _parallel(**attributes: Any) -> list[Array]:
    """Make integer arrays of attributes that have one length."""
    count = len(next(iter(attributes.values())))
    for name, values in attributes.items():
        check_count(name, values, count)
    return [np.array(values, np.int64) for values in attributes.values()]


def _floats(name: str, values: Floats, tensor: Array | None, *counts: int) -> Array:
    """Read an attribute that may also come as `name`_as_tensor."""
    if values and tensor is not None:
        raise InvalidGraph(f"{name} and {name}_as_tensor must not both be given")
    if tensor is not None and tensor.dtype.kind != "f":
        raise InvalidGraph(f"{name} must be floats, not {tensor.dtype}")
    array = np.array(values if tensor is None else tensor, np.float64).ravel()
    check_count(name, array, *counts)
    return array


@op("TreeEnsemble", since=5, domain=ML)
class TreeEnsemble:
    def __init__(
        self,
        *,
        tree_roots: Ints,
        nodes_featureids: Ints,
        nodes_modes: Array,
        nodes_splits: Array,
        nodes_truenodeids: Ints,
        nodes_trueleafs: Ints,
        nodes_falsenodeids: Ints,
        nodes_falseleafs: Ints,
        leaf_targetids: Ints,
        leaf_weights: Array,
        n_targets: int | None = None,
        nodes_missing_value_tracks_true: Ints = (),
        nodes_hitrates: Array | None = None,
        membership_values: Array | None = None,
        aggregate_function: int = 1,
        post_transform: int = 0,
    ) -> None:
        if nodes_modes.dtype != np.uint8:
            raise InvalidGraph(f"nodes_modes must be uint8, not {nodes_modes.dtype}")
        features, modes, nan_is_true, true, true_is_leaf, false, false_is_leaf = _parallel(
            nodes_featureids=nodes_featureids,
            nodes_modes=nodes_modes.ravel(),
            nodes_missing_value_tracks_true=nodes_missing_value_tracks_true
            or [0] * len(nodes_featureids),
            nodes_truenodeids=nodes_truenodeids,
            nodes_trueleafs=nodes_trueleafs,
            nodes_falsenodeids=nodes_falsenodeids,
            nodes_falseleafs=nodes_falseleafs,
        )
        roots, targets = np.array(tree_roots, np.int64), np.array(leaf_targetids, np.int64)
        count = int(targets.max(initial=0)) + 1 if n_targets is None else n_targets
        children = np.column_stack([true, false])
        is_leaf = np.column_stack([true_is_leaf, false_is_leaf]) != 0
        check_range("nodes_modes", modes, len(Mode))
        check_range("tree_roots", roots, len(features))
        check_range("the list of child nodes", children[~is_leaf], len(features))
        check_range("the list of child leaves", children[is_leaf], len(targets))
        check_range("leaf_targetids", targets, count)
        splits = Splits(
            roots,
            features,
            modes,
            _floats("nodes_splits", (), nodes_splits, len(features)),
            nan_is_true != 0,
            np.where(is_leaf, ~children, children),
            _members(modes, membership_values),
        )
        weights = _floats("leaf_weights", (), leaf_weights, len(targets))
        leaves = Leaves(len(targets), np.arange(len(targets)), targets, weights)
        aggregate = choose("aggregate_function", aggregate_function, dict(enumerate(_AGGREGATES)))
        transforms = dict(enumerate(common.TRANSFORMS.values()))
        self._ensemble = Ensemble(splits, leaves, count, aggregate)
        self._transform = choose("post_transform", post_transform, transforms)

    def __call__(self, x: Tensor) -> Tensor:
        return self._transform(self._ensemble(x, x.dtype))


def _members(modes: Array, tensor: Array | None) -> dict[int, Array]:
    values = (
        np.empty(0) if tensor is None else _floats("membership_values", (), tensor, tensor.size)
    )
    # NaN ends a set, and never matches.
    sets = [part for part in np.split(values, np.flatnonzero(np.isnan(values)) + 1) if part.size]
    splits = np.flatnonzero(modes == Mode.BRANCH_MEMBER).tolist()
    if len(sets) != len(splits):
        raise InvalidGraph(f"membership_values has {len(sets)} sets for {len(splits)} nodes")
    return dict(zip(splits, sets, strict=True))


class _NumberedNodes:
    """The older operators' nodes, which are named by a tree's number and a node's."""

    def __init__(
        self,
        *,
        nodes_treeids: Ints = (),
        nodes_nodeids: Ints = (),
        nodes_featureids: Ints = (),
        nodes_modes: Sequence[str] = (),
        nodes_values: Floats = (),
        nodes_values_as_tensor: Array | None = None,
        nodes_truenodeids: Ints = (),
        nodes_falsenodeids: Ints = (),
        nodes_missing_value_tracks_true: Ints = (),
        nodes_hitrates: Floats = (),
        nodes_hitrates_as_tensor: Array | None = None,
    ) -> None:
        for mode in set(nodes_modes):
            choose("an entry of nodes_modes", mode, _MODES)
        trees, numbers, features, modes, nan_is_true, true, false = _parallel(
            nodes_treeids=nodes_treeids,
            nodes_nodeids=nodes_nodeids,
            nodes_featureids=nodes_featureids,
            nodes_modes=list(map(_MODES.get, nodes_modes)),
            nodes_missing_value_tracks_true=nodes_missing_value_tracks_true
            or [0] * len(nodes_treeids),
            nodes_truenodeids=nodes_truenodeids,
            nodes_falsenodeids=nodes_falsenodeids,
        )
        if not len(trees):
            raise InvalidGraph("the model has no trees")
        thresholds = _floats("nodes_values", nodes_values, nodes_values_as_tensor, len(trees))
        self._names, self._positions = np.unique(_names(trees, numbers), return_index=True)
        if len(self._names) < len(trees):
            raise InvalidGraph("two nodes have the same tree id and node id")
        inner = modes != _LEAF
        # For each node, the number of its split, or `~leaf`.
        self._references = np.where(inner, inner.cumsum() - 1, -(~inner).cumsum())
        children = [self._find(trees[inner], side[inner]) for side in (true, false)]
        # A tree's root is its first node that is nobody's child. A cycle may leave it none.
        is_child = np.isin(self._references, children)
        order = np.argsort(is_child, kind="stable")
        self.splits = Splits(
            self._references[order[np.unique(trees[order], return_index=True)[1]]],
            features[inner],
            modes[inner],
            thresholds[inner],
            nan_is_true[inner] != 0,
            np.column_stack(children),
            {},
        )

    def _find(self, trees: Array, numbers: Array) -> Array:
        """Return the numbers of splits, and `~leaf` for leaves."""
        names = _names(trees, numbers)
        found = np.searchsorted(self._names, names).clip(max=len(self._names) - 1)
        missing = np.flatnonzero(self._names[found] != names)
        if missing.size:
            raise InvalidGraph(f"tree {trees[missing[0]]} has no node {numbers[missing[0]]}")
        return self._references[self._positions[found]]

    def leaves(
        self, prefix: str, count: int, ids: Sequence[Ints], weights: Floats, tensor: Array | None
    ) -> Leaves:
        """Read the tree, node and target ids and the weights of the attributes `prefix`_*."""
        names = (f"{prefix}_treeids", f"{prefix}_nodeids", f"{prefix}_ids")
        trees, numbers, targets = _parallel(**dict(zip(names, ids, strict=True)))
        check_range(names[2], targets, count)
        values = _floats(f"{prefix}_weights", weights, tensor, len(targets))
        owners = ~self._find(trees, numbers)
        # Some converters also give weights to inner nodes, where no traversal ends.
        kept = owners >= 0
        return Leaves(int((self._references < 0).sum()), owners[kept], targets[kept], values[kept])


def _names(trees: Array, numbers: Array) -> Array:
    check_range("the list of tree ids", trees, 1 << 31)
    check_range("the list of node ids", numbers, 1 << 32)
    return trees << 32 | numbers


def _with_base(scores: Tensor, base: Array) -> Tensor:
    return scores + ir.constant(base, scores.dtype) if base.size else scores


@op("TreeEnsembleRegressor", domain=ML)
class TreeEnsembleRegressor(_NumberedNodes):
    def __init__(
        self,
        *,
        n_targets: int = 1,
        target_treeids: Ints = (),
        target_nodeids: Ints = (),
        target_ids: Ints = (),
        target_weights: Floats = (),
        target_weights_as_tensor: Array | None = None,
        base_values: Floats = (),
        base_values_as_tensor: Array | None = None,
        aggregate_function: str = "SUM",
        post_transform: str = "NONE",
        **nodes: Any,
    ) -> None:
        super().__init__(**nodes)
        ids = (target_treeids, target_nodeids, target_ids)
        leaves = self.leaves("target", n_targets, ids, target_weights, target_weights_as_tensor)
        choose("aggregate_function", aggregate_function, dict.fromkeys(_AGGREGATES))
        self._ensemble = Ensemble(self.splits, leaves, n_targets, aggregate_function)
        self._base = _floats("base_values", base_values, base_values_as_tensor, 0, n_targets)
        self._finish = common.output_transform(post_transform)

    def __call__(self, x: Tensor) -> Tensor:
        return self._finish(_with_base(self._ensemble(x, common.working_type(x)), self._base))


@op("TreeEnsembleClassifier", domain=ML)
class TreeEnsembleClassifier(_NumberedNodes):
    def __init__(
        self,
        *,
        classlabels_int64s: Ints | None = None,
        classlabels_strings: Sequence[str] | None = None,
        class_treeids: Ints = (),
        class_nodeids: Ints = (),
        class_ids: Ints = (),
        class_weights: Floats = (),
        class_weights_as_tensor: Array | None = None,
        base_values: Floats = (),
        base_values_as_tensor: Array | None = None,
        post_transform: str = "NONE",
        **nodes: Any,
    ) -> None:
        super().__init__(**nodes)
        self._labels = common.one_of(
            classlabels_int64s=classlabels_int64s, classlabels_strings=classlabels_strings
        )
        count, ids = len(self._labels), (class_treeids, class_nodeids, class_ids)
        leaves = self.leaves("class", count, ids, class_weights, class_weights_as_tensor)
        self._base = _floats("base_values", base_values, base_values_as_tensor, 0, 1, count)
        # Converters write a binary model as one score for the second class, under either id.
        self._is_binary = count == 2 and len(self._base) < 2 and len(set(class_ids)) == 1
        if self._is_binary:
            leaves.targets[:], count = 0, 1
        self._is_probability = post_transform in ("NONE", "PROBIT") and (leaves.weights >= 0).all()
        self._ensemble = Ensemble(self.splits, leaves, count, "SUM")
        self._finish = common.output_transform(post_transform)

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        scores = _with_base(self._ensemble(x, common.working_type(x)), self._base)
        if self._is_binary:
            scores = common.both_classes(scores, is_probability=bool(self._is_probability))
        return common.label_of_best(scores, self._labels), self._finish(scores)
