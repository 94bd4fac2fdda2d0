"""Says which of the model's nodes each kernel computes, for profiles and errors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import cache

from onnxjit.ir import Tensor
from onnxjit.ir.origins import Origins, TracedNode, computed_part, only_moves
from onnxjit.ir.primitives import loops, views
from onnxjit.passes.schedule.schedule import Kernel
from onnxjit.runtime.plan import Failure


def attribute_nodes(kernels: Sequence[Kernel], origins: Origins) -> None:
    """A kernel lists its anchor's nodes, and the nodes without an anchor that it completes.

    So a matmul is listed neither under the layer before it, whose kernel may cast its operand, nor
    under the next, which may scale its result. Only a kernel with no such node lists what it helps
    with, or else what it copies.
    """
    kernel_counts = Counter(x for kernel in kernels for x in kernel.inlined)
    anchor_nodes = [
        origins.nodes([] if k.anchor is None else [k.anchor], direct=False) for k in kernels
    ]
    anchored = set[TracedNode]().union(*anchor_nodes)

    @cache
    def completed_by(tensor: Tensor) -> set[TracedNode]:
        return origins.nodes([tensor], direct=True)

    for kernel, of_anchor in zip(kernels, anchor_nodes, strict=True):
        computed = [x for x in kernel.inlined if not (only_moves(x) or x.foldable)]
        own = [x for x in computed if kernel_counts[x] == 1]
        own += [kernel.stored] if kernel.stored.op is views.CONCAT else []
        nodes = of_anchor | (origins.nodes(own, direct=True) - anchored)
        # Every layer may have a node for the same cheap value, which each kernel computes again.
        repeated = [completed_by(x) for x in computed if kernel_counts[x] > 1]
        if repeated or not nodes:
            helped = origins.nodes(own or [_copied(kernel)], direct=False)
            nodes = (nodes or helped) | origins.read_by(helped, repeated)
        ordered = sorted(nodes, key=origins.positions.__getitem__)
        kernel.origins = tuple(dict.fromkeys(node.origin for node in ordered))
        last = ordered[-1].origin if ordered else ""
        kernel.title = last if kernel.anchor is None else origins.origin(kernel.anchor)
        checks = ((x.attrs["check"], origins.origin(x)) for x in kernel.checks)
        kernel.failures = tuple(Failure(each.error, each.message, name) for each, name in checks)


def _copied(kernel: Kernel) -> Tensor:
    """An independent loop is the compiler's own, so no node stands for it."""
    is_ours = kernel.stored.op is loops.LOOP and kernel.stored.attrs["tag"].is_independent
    return computed_part(kernel.value) if is_ours else kernel.stored
