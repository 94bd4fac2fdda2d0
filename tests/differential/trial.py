"""Tries one seed."""

import traceback
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import onnxjit.backends.cpu.compiler  # noqa: F401  (It registers every template.)
from onnxjit.backends.cpu.lowering import CPU_RULES
from onnxjit.backends.cpu.template import TEMPLATES
from onnxjit.passes.dump import Dump
from onnxjit.passes.rewrite.rules import GENERAL_RULES
from tests.differential import builds, hostile, peer
from tests.differential.comparison import Expectation
from tests.differential.generator import generate
from tests.differential.products import PRODUCTS
from tests.differential.specification import Undefined


def expectations(case):
    return [Expectation(case, call) for call in range(len(case.feeds))]


def _described(error):
    while error.__cause__:
        error = error.__cause__
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} in {place.name}: {error}"


def fault(case, build, expected=None):
    """Describe the first thing that a build gets wrong, or return None."""
    expected = expected or expectations(case)
    try:
        results = build.run(case)
    except Exception as error:
        return _described(error)
    for call, outputs in enumerate(results):
        for name, got in zip(case.outputs, outputs, strict=True):
            difference = expected[call].difference(name, got)
            if difference and not _follows_from_products(case, build, call, name, got):
                return f"Wrong: in call {call}, {difference}"
    return None


def _follows_from_products(case, build, call, name, got):
    """Whether the build's own products are right, and `got` is right for them.

    Noise tries only some of the results that a product may have. After a softmax of huge scores,
    another may lead far from all of those.
    """
    needed = case.with_outputs([name]).prune().model.graph.node
    nodes = [n for n in needed[:-1] if n.op_type in PRODUCTS and not n.doc_string]
    if not nodes:
        return False
    names = [node.output[0] for node in nodes]
    shown = [dict(zip(names, y, strict=True)) for y in build.run(case.with_outputs(names))]
    try:
        for node, product in zip(nodes, names, strict=True):
            if Expectation(case, call).difference(product, shown[call][product]):
                return False
            case = case.cut(node, shown)
        return not Expectation(case, call).difference(name, got)
    except Undefined:
        return False


def rules_and_templates():
    return sorted(rule.name for rule in (*GENERAL_RULES.rules, *CPU_RULES.rules)) + sorted(
        {f.__name__ for f in TEMPLATES.values()}
    )


@contextmanager
def _coverage():
    """Yields the names of the rules and templates that are used, and of the rules that decline."""
    seen, note = Counter(), Dump.note_rewrite

    def note_rewrite(dump, rule, origin, refusal=None):
        seen[rule if refusal is None else f"{rule}: {refusal}"] += 1
        note(dump, rule, origin, refusal)

    def counted(template):
        return lambda writer: (seen.update([template.__name__]), template(writer))[1]

    templates = {anchor: counted(template) for anchor, template in TEMPLATES.items()}
    with (
        mock.patch.object(Dump, "note_rewrite", note_rewrite),
        mock.patch.dict(TEMPLATES, templates),
    ):
        yield seen


def trial(seed, announce=lambda record, stage: None):
    """Returns a record that JSON can hold. `announce` hears of each stage, in case of a crash."""
    case = generate(seed)
    expected, record = expectations(case), {"seed": seed, "builds": []}
    record["nodes"] = len(case.model.graph.node)
    with _coverage() as seen:
        for build in (builds.Build(), builds.variant(seed)):
            announce(record, str(build))
            record["builds"] += build.traits
            if found := fault(case, build, expected):
                record["fault"] = f"[{build}] {found}"[:400]
                break
    record["coverage"] = sorted(seen)
    announce(record, "ONNX Runtime")
    record["peer"], details = peer.opinion(case, expected)
    if details:
        record["peer details"] = details[:300]
    return record


def hostile_trial(seed, announce=lambda record, stage: None):
    case = hostile.generate(seed)
    operator = case.model.graph.node[0].op_type
    record = {"seed": seed, "nodes": 1, "outcome": "a result"}
    announce(record, operator)
    try:
        builds.Build(guarded=True).run(case)
    except Exception as error:
        record["outcome"] = type(error).__name__
        if not hostile.is_clear(error):
            record["fault"] = f"[{operator}] {_described(error)}"[:400]
    return record
