"""The passes from a traced region to a schedule, which are the same for every device."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence

from onnxjit.ir.printer import format_graph
from onnxjit.ir.region import Region
from onnxjit.ir.tensor import Primitive, Role, Tensor
from onnxjit.ir.verifier import verify
from onnxjit.passes.dump import Dump
from onnxjit.passes.rewrite.rules import GENERAL_RULES
from onnxjit.passes.rewrite.slice_pushdown import push_slices_down
from onnxjit.passes.schedule.fusion import fuse
from onnxjit.passes.schedule.layout import Layouts
from onnxjit.passes.schedule.schedule import Schedule, kernels


def schedule_region(
    region: Region,
    lower: Callable[[Sequence[Tensor], Layouts], list[Tensor]],
    dump: Dump,
    *,
    optimize: bool,
) -> Schedule:
    """`lower` brings a graph into the form that a device's templates take."""
    layouts, outputs, origins = Layouts(), region.outputs, dump.origins
    guards = "".join(f"guard {left} {relation} 0\n" for left, relation in region.guards)
    dump.write("1-traced.txt", lambda: guards + format_graph(outputs, origins))
    verified: set[Tensor] = set()
    verify(outputs, origins, verified)
    if optimize:
        outputs = push_slices_down(GENERAL_RULES.apply(outputs, dump), dump)
    dump.write("2-rewritten.txt", lambda: format_graph(outputs, origins))
    outputs = lower(outputs, layouts)
    dump.write("3-lowered.txt", lambda: format_graph(outputs, origins))
    dump.write("rewrites.txt", lambda: "".join(dump.rewrites))
    verify(outputs, origins, verified)
    schedule = fuse(outputs, layouts, origins, merge=optimize)
    dump.write("4-kernels.txt", lambda: "\n\n".join(map(str, kernels(schedule.items))))
    return schedule


def expanded(tensor: Tensor, templates: Container[Primitive | None]) -> Tensor | None:
    """An anchor that none of `templates` takes, in simpler primitives."""
    if tensor.foldable or tensor.op.expand is None or tensor.op in templates:
        return None
    return tensor.op.expand(tensor) if tensor.op.role is Role.ANCHOR else None
