import dataclasses

import ml_dtypes
import numpy as np
import onnx
import pytest

from tests.conformance import corpus, edge_cases, judge

CASES = {case.name: case for case in corpus.generate()}


@pytest.mark.parametrize("name", CASES)
def test_node_case(name):
    judge.judge(CASES[name])


@pytest.mark.parametrize("name", edge_cases.CASES)
def test_edge_case(name):
    edge_cases.check(edge_cases.CASES[name])


def test_special_treatment_names_real_cases():
    assert judge.EXCUSED.keys() | judge.RANDOM.keys() <= CASES.keys()


@pytest.mark.parametrize("name", judge.EXCUSED)
def test_an_excused_cast_is_right_where_it_is_defined(name):
    [([x, *others], [y])] = CASES[name].data_sets
    limits = ml_dtypes.iinfo(y.dtype)
    is_defined = (x >= limits.min) & (x <= limits.max)
    assert is_defined.any() and not is_defined.all()
    data_set = [x * is_defined, *others], [np.where(is_defined, y, np.zeros_like(y))]
    judge.check(dataclasses.replace(CASES[name], data_sets=[data_set]))


def test_a_stale_excuse_fails(monkeypatch):
    monkeypatch.setitem(judge.EXCUSED, "test_identity", "No reason.")
    with pytest.raises(AssertionError, match="stale"):
        judge.judge(CASES["test_identity"])


def test_a_wrong_value_fails():
    [(inputs, [y])] = CASES["test_identity"].data_sets
    case = dataclasses.replace(CASES["test_identity"], data_sets=[(inputs, [y * 1.002])])
    with pytest.raises(AssertionError, match="differs"):
        judge.judge(case)


@pytest.mark.parametrize(
    "owner, name, value", [(onnx, "__version__", "1.23.0"), (corpus, "MIN_CASES", 10**6)]
)
def test_another_corpus_is_refused(monkeypatch, owner, name, value):
    monkeypatch.setattr(owner, name, value)
    with pytest.raises(corpus.BrokenCorpus):
        corpus.generate.__wrapped__()


@pytest.mark.parametrize(
    "change", [lambda x: [], lambda x: [x, x], lambda x: [x[0]], lambda x: [x.astype(np.int8)]]
)
def test_data_that_does_not_match_its_graph_is_refused(change):
    [(inputs, [y])] = CASES["test_identity"].data_sets
    with pytest.raises(corpus.BrokenCorpus, match="does not match"):
        dataclasses.replace(CASES["test_identity"], data_sets=[(inputs, change(y))])


@pytest.mark.parametrize(
    "name", ["test_add", "test_identity_opt", "test_identity_sequence", "test_cast_FLOAT_to_INT4"]
)
def test_a_case_survives_the_disk(tmp_path, name):
    case = CASES[name]
    corpus.write(case, tmp_path)
    found = corpus.read(tmp_path / name)
    assert (found.model, found.rtol, found.atol) == (case.model, case.rtol, case.atol)
    judge.assert_matches(list(found.data_sets[0]), case.data_sets[0], 0, 0, name)
