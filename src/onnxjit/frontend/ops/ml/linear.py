"""Linear models and support vector machines."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from onnxjit import ir
from onnxjit.base.dtypes import BOOL, FLOAT32, FLOAT64, INT64, Array
from onnxjit.base.errors import InvalidGraph
from onnxjit.frontend.ops.math.distances import squared_distances
from onnxjit.frontend.ops.ml import common
from onnxjit.frontend.ops.ml.common import ML, Floats, as_matrix, as_rows, check_count
from onnxjit.frontend.registry import op
from onnxjit.ir import Tensor, dims

# Beyond this exponent, rounding a distance to float32 would show in the RBF kernel.
_MAX_FLOAT32_EXPONENT = 32


class _Affine:
    """`x @ weights.T + intercepts`"""

    def __init__(self, weights: Array, intercepts: Floats) -> None:
        self._weights = ir.constant(weights, FLOAT32).transposed
        self._intercepts = ir.constant(intercepts or 0, FLOAT32)
        self._features = weights.shape[1]

    def __call__(self, x: Tensor) -> Tensor:
        dtype = common.working_type(x)
        product = as_rows(x, self._features).cast(dtype) @ self._weights.cast(dtype)
        return product + self._intercepts.cast(dtype)


@op("LinearRegressor", domain=ML)
class LinearRegressor:
    def __init__(
        self,
        *,
        coefficients: Floats = (),
        intercepts: Floats = (),
        targets: int = 1,
        post_transform: str = "NONE",
    ) -> None:
        check_count("intercepts", intercepts, 0, targets)
        self._scores = _Affine(as_matrix("coefficients", coefficients, targets), intercepts)
        self._finish = common.output_transform(post_transform)

    def __call__(self, x: Tensor) -> Tensor:
        return self._finish(self._scores(x))


@op("LinearClassifier", domain=ML)
class LinearClassifier:
    """`multi_class` records how the model was trained; `post_transform` says how it is run."""

    def __init__(
        self,
        *,
        coefficients: Floats,
        intercepts: Floats = (),
        classlabels_ints: Sequence[int] | None = None,
        classlabels_strings: Sequence[str] | None = None,
        multi_class: int = 0,
        post_transform: str = "NONE",
    ) -> None:
        self._labels = common.one_of(
            classlabels_ints=classlabels_ints, classlabels_strings=classlabels_strings
        )
        count = len(self._labels)
        check_count("intercepts", intercepts, 0, count, *[1] * (count == 2))
        weights = as_matrix("coefficients", coefficients, len(intercepts) or count)
        self._scores, self._is_binary = _Affine(weights, intercepts), len(weights) < count
        self._is_probability = post_transform in ("NONE", "PROBIT")
        self._finish = common.output_transform(post_transform)

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        scores = ranked = self._scores(x)
        if self._is_binary:
            ranked = common.both_classes(scores, is_probability=False)
            scores = common.both_classes(scores, is_probability=self._is_probability)
        return common.label_of_best(ranked, self._labels), self._finish(scores)


class _SvmKernel:
    """Compares each row with each support vector."""

    def __init__(self, kind: str, parameters: Floats, vectors: Array) -> None:
        check_count("kernel_params", parameters, 0, 3)
        self._gamma, self._offset, self._degree = parameters or (0.0, 0.0, 0.0)
        kinds = {"LINEAR": self._dot, "POLY": self._poly, "RBF": self._rbf, "SIGMOID": self._tanh}
        self._function = common.choose("kernel_type", kind, kinds)
        self._vectors, self._features = ir.constant(vectors), vectors.shape[1]
        spread = np.square(vectors - vectors.mean(axis=0), dtype=np.float64).sum(axis=1).max()
        self._needs_double = self._gamma * spread > _MAX_FLOAT32_EXPONENT

    def __call__(self, x: Tensor) -> Tensor:
        return self._function(as_rows(x, self._features).cast(common.working_type(x)))

    def _dot(self, x: Tensor) -> Tensor:
        return x @ self._vectors.transposed.cast(x.dtype)

    def _poly(self, x: Tensor) -> Tensor:
        base = self._dot(x) * self._gamma + self._offset
        if self._degree not in (1, 2, 3, 4, 5):
            return ir.power(base, self._degree)
        result = base
        for _ in range(1, int(self._degree)):
            result *= base
        return result

    def _rbf(self, x: Tensor) -> Tensor:
        dtype = FLOAT64 if self._needs_double else x.dtype
        distances = squared_distances(x.cast(dtype), self._vectors.cast(dtype))
        return ir.exp(distances.cast(x.dtype) * -self._gamma)

    def _tanh(self, x: Tensor) -> Tensor:
        return ir.tanh(self._dot(x) * self._gamma + self._offset)


@op("SVMRegressor", domain=ML)
class SvmRegressor:
    def __init__(
        self,
        *,
        coefficients: Floats = (),
        rho: Floats = (),
        n_supports: int = 0,
        support_vectors: Floats = (),
        kernel_type: str = "LINEAR",
        kernel_params: Floats = (),
        one_class: int = 0,
        post_transform: str = "NONE",
    ) -> None:
        check_count("rho", rho, 1)
        self._kernel = None
        if n_supports:
            check_count("coefficients", coefficients, n_supports)
            vectors = as_matrix("support_vectors", support_vectors, n_supports)
            self._kernel = _SvmKernel(kernel_type, kernel_params, vectors)
        self._scores = _Affine(as_matrix("coefficients", coefficients, 1), rho)
        self._one_class, self._finish = one_class, common.output_transform(post_transform)

    def __call__(self, x: Tensor) -> Tensor:
        scores = self._scores(self._kernel(x) if self._kernel else x)
        if self._one_class:
            scores = ir.where(scores > 0, ir.as_tensor(1, scores.dtype), -1)
        return self._finish(scores)


@op("SVMClassifier", domain=ML)
class SvmClassifier:
    """One machine for each pair of classes, as in libsvm; without vectors, one per class."""

    def __init__(
        self,
        *,
        coefficients: Floats = (),
        rho: Floats = (),
        classlabels_ints: Sequence[int] | None = None,
        classlabels_strings: Sequence[str] | None = None,
        vectors_per_class: Sequence[int] = (),
        support_vectors: Floats = (),
        kernel_type: str = "LINEAR",
        kernel_params: Floats = (),
        prob_a: Floats = (),
        prob_b: Floats = (),
        post_transform: str = "NONE",
    ) -> None:
        self._labels = common.one_of(
            classlabels_ints=classlabels_ints, classlabels_strings=classlabels_strings
        )
        self._finish = common.output_transform(post_transform)
        self._kernel, count = None, len(self._labels)
        if not any(vectors_per_class):
            check_count("rho", rho, 1, count)
            self._scores = _Affine(as_matrix("coefficients", coefficients, count), rho)
            return
        check_count("vectors_per_class", vectors_per_class, count)
        if count < 2 or min(vectors_per_class) < 0:
            raise InvalidGraph(f"vectors_per_class cannot be {list(vectors_per_class)}")
        total = sum(vectors_per_class)
        check_count("coefficients", coefficients, (count - 1) * total)
        check_count("rho", rho, count * (count - 1) // 2)
        check_count("prob_a", prob_a, 0, len(rho))
        check_count("prob_b", prob_b, len(prob_a))
        vectors = as_matrix("support_vectors", support_vectors, total)
        self._kernel = _SvmKernel(kernel_type, kernel_params, vectors)
        self._pairs, self._calibration = np.triu_indices(count, 1), (prob_a, prob_b)
        duals = as_matrix("coefficients", coefficients, count - 1)
        self._scores = _Affine(self._pair_weights(duals, vectors_per_class), rho)

    def _pair_weights(self, duals: Array, sizes: Sequence[int]) -> Array:
        """A vector has a coefficient against each other class. Spread them out by pair."""
        spans = [slice(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]
        weights = np.zeros((len(self._pairs[0]), duals.shape[1]), np.float32)
        for row, first, second in zip(weights, *self._pairs, strict=True):
            row[spans[first]] = duals[second - 1, spans[first]]
            row[spans[second]] = duals[first, spans[second]]
        return weights

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        if self._kernel is None:
            scores = self._scores(x)
            return common.label_of_best(scores, self._labels), self._finish(scores)
        scores = self._scores(self._kernel(x))
        label = common.label_of_best(self._votes(scores), self._labels)
        if self._calibration[0]:
            scores = _couple(self._pairwise_probabilities(scores))
        elif len(self._labels) == 2:
            scores = common.both_classes(scores, is_probability=False)
        return label, self._finish(scores)

    def _votes(self, scores: Tensor) -> Tensor:
        """A positive score is a vote for the pair's first class, and any other for its second."""
        classes = np.arange(len(self._labels))
        first, second = (side[:, None] == classes for side in self._pairs)
        moved = ir.constant(first.astype(np.float32) - second)
        return (scores > 0).cast(FLOAT32) @ moved + ir.constant(second.sum(axis=0), FLOAT32)

    def _pairwise_probabilities(self, scores: Tensor) -> Tensor:
        """[i, j, row] is the chance of class i given that it is i or j, and zero where i == j."""
        slope, offset = (ir.constant(values, scores.dtype) for values in self._calibration)
        chances = ir.clip(ir.sigmoid(-(scores * slope + offset)), 1e-7, 1 - 1e-7)
        count = len(self._labels)
        pair = np.zeros((count, count), np.int64)
        pair[self._pairs] = np.arange(len(self._pairs[0]))
        spread = ir.take(chances.transposed, ir.constant(pair + pair.T), 0)
        lead = ir.from_index((count, count, 1), lambda i, j, _: j - i)
        return ir.where(lead > 0, spread, ir.where(lead < 0, 1 - spread, 0))


def _couple(pairwise: Tensor) -> Tensor:
    """Find the probabilities that best explain the pairwise ones: minimize pᵀQp with Σp = 1.

    This is method 2 of Wu, Lin and Weng (2004). It stops where libsvm's does, well short of the
    minimum, since that is what the trained model predicts. Each iteration improves one class.
    """
    count, rows = dims.hint(pairwise.shape[0]), pairwise.shape[2]
    classes = ir.arange(count).unsqueeze(1)
    diagonal = (pairwise * pairwise).sum(0)
    on_diagonal = ir.equal(classes.unsqueeze(1), classes)
    q = ir.where(on_diagonal, diagonal, -pairwise * pairwise.permute((1, 0, 2)))

    def improve(number: Tensor, state: Sequence[Tensor]) -> ir.Iteration:
        _, active, p, gradient = state
        chosen, value = ir.remainder(number, count), (p * gradient).sum(0)
        error = abs(gradient - value).max(0)
        active &= (chosen > 0) | (error >= 0.005 / count)
        change = (value - ir.take(gradient, chosen, 0)) / ir.take(diagonal, chosen, 0)
        change = ir.where(active, change, 0)
        p = (p + ir.where(ir.equal(classes, chosen), change, 0)) / (1 + change)
        gradient = (gradient + change * ir.take(q, chosen, 0)) / (1 + change)
        return ir.Iteration([active.cast(INT64).sum() > 0, active, p, gradient])

    uniform = ir.full((count, rows), 1 / count, pairwise.dtype)
    start = [ir.constant(True), ir.full((rows,), True, BOOL), uniform, q.sum(1) / count]
    _, _, p, gradient = ir.loop(max(100, count) * count, start, improve, while_state=0).state
    return ir.where(ir.is_nan(gradient), gradient, p).transposed
