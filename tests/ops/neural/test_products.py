"""MatMul, Gemm, GroupedMatMul and Einsum."""

from functools import partial

import numpy as np
import pytest

from onnxjit.base.errors import Fail, InvalidArgument, InvalidGraph
from tests.ops.neural.checks import check, normal
from tests.support import assert_close, assert_like_onnxruntime, assert_product, node_model, run_op


@pytest.mark.parametrize(
    "left, right",
    [
        ((5,), (5,)),
        ((0, 5), (5,)),
        ((5,), (2, 5, 3)),
        ((2, 1, 4, 5), (3, 5, 19)),
        ((3, 0), (0, 4)),
    ],
)
def test_matmul_follows_numpy(left, right):
    a, b = normal(*left), normal(*right)
    assert_product(run_op("MatMul", a, b), np.matmul, a, b)


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint64, np.float64, np.float16])
def test_gemm_in_each_type(dtype):
    a, b, c = (abs(normal(*shape) * 4).astype(dtype) for shape in [(5, 3), (4, 5), (4,)])
    got = run_op("Gemm", a, b, c, transA=1, transB=1, alpha=2.0, beta=0.5)
    expected = 2 * (a.T.astype(np.float64) @ b.T) + 0.5 * c.astype(np.float64)
    assert_close(got, expected.astype(dtype), 1e-3)


def test_gemm_keeps_all_64_bits():
    a, b = np.array([[2**53 + 1]]), np.array([[3]])
    assert run_op("Gemm", a, b, b, alpha=2.0) == (2**53 + 1) * 6 + 3


def test_gemm_ignores_c_when_beta_is_zero():
    a = normal(2, 2)
    assert_product(run_op("Gemm", a, a, np.float32([np.nan]), beta=0.0), np.matmul, a, a)


def test_gemm_of_opset_6_broadcasts():
    a, c = normal(3, 3), normal(3)
    assert_product(run_op("Gemm", a, a, c, broadcast=1, opset=6), lambda a, c: a @ a + c, a, c)


def test_gemm_takes_batches_from_opset_29_only():
    a, b = normal(2, 3, 4), normal(4, 5)
    assert_product(run_op("Gemm", a, b, opset=29), np.matmul, a, b)
    with pytest.raises(Fail, match="matrices"):
        run_op("Gemm", a, b, opset=28)


@pytest.mark.parametrize("rows", [0, 3, 150])
@pytest.mark.parametrize("transposed", [0, 1])
def test_grouped_matmul(rows, transposed):
    x, weights, bias = normal(rows, 9), normal(4, 9, 17), normal(4, 17)
    indices = np.random.default_rng(0).integers(0, 4, (rows, 2))
    inputs = x, weights.swapaxes(1, 2).copy() if transposed else weights, indices, bias
    got = run_op("GroupedMatMul", *inputs, transB=transposed, opset=29)
    operands = x, weights[indices], bias[indices]
    assert_product(got, lambda x, w, b: np.einsum("mk,mskn->msn", x, w) + b, *operands)


def test_grouped_matmul_refuses_a_negative_group():
    with pytest.raises(InvalidArgument, match="-1 is not one of 4"):
        run_op("GroupedMatMul", normal(1, 2), normal(4, 2, 3), np.array([[-1]]), opset=29)


@pytest.mark.parametrize(
    "equation, shapes",
    [
        ("bhqd,bkhd->bqhk", [(2, 3, 4, 5), (2, 6, 3, 5)]),
        ("ij,jk,kl,l->i", [(9, 2), (2, 8), (8, 3), (3,)]),
        ("iij,jk->ki", [(3, 3, 4), (4, 2)]),
        ("...ij,...jk", [(2, 1, 3, 4), (1, 5, 4, 2)]),
        ("a...b , b -> ...a", [(2, 3, 4, 5), (5,)]),
        ("bA,c", [(2, 3), (4,)]),
        ("ij,ij->i", [(3, 20), (3, 20)]),
        ("ijk,l->j", [(2, 3, 4), (5,)]),
        ("ii", [(4, 4)]),
        (",i->i", [(), (3,)]),
        ("ij,jk", [(3, 0), (0, 2)]),
    ],
)
def test_einsum_follows_numpy(equation, shapes):
    inputs = [normal(*shape) for shape in shapes]
    assert_product(
        run_op("Einsum", *inputs, equation=equation), partial(np.einsum, equation), *inputs
    )


def test_einsum_wraps_narrow_integers():
    x = (normal(4, 9) * 40).astype(np.int8)
    assert_close(run_op("Einsum", x, x, equation="ij,kj"), x @ x.T)


def test_einsum_of_varying_sizes():
    check("Einsum", normal(2, 3, 4), normal(4, 5), others=[normal(7, 1, 4)], equation="bsd,dh->hbs")


@pytest.mark.parametrize("equation", ["i1->i", "ij->ii", "ij->k", "...i...->i", "i,j"])
def test_bad_equations_are_refused(equation):
    with pytest.raises(InvalidGraph, match=r"equation|letters|operands"):
        run_op("Einsum", normal(2, 2), equation=equation)


@pytest.mark.parametrize("columns", [1, 3])
def test_few_columns_of_weights(columns):
    check("MatMul", normal(2, 19, 101), normal(101, columns))


@pytest.mark.parametrize("right", [(37, 70), (3, 37, 5)])
def test_one_row_times_a_fed_matrix(right):
    assert_like_onnxruntime(*node_model("MatMul", normal(1, 37), normal(*right)))
