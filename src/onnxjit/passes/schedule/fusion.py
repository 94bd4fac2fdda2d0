"""Decides which tensors are stored, and so which kernels there are.

The walk goes from the outputs to the inputs. A tensor is computed inside its reader's kernel when
that costs no extra work: it has one reader, which needs each element once. Otherwise it is stored.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from onnxjit.ir.dims import Dim
from onnxjit.ir.indexing import fresh_index
from onnxjit.ir.origins import Origins
from onnxjit.ir.primitives import leaves, loops, views
from onnxjit.ir.primitives.loops import LoopParts, LoopTag
from onnxjit.ir.tensor import Role, Tensor, node, topological
from onnxjit.passes.analysis.size_estimates import typical
from onnxjit.passes.schedule.attribution import attribute_nodes
from onnxjit.passes.schedule.layout import Layouts
from onnxjit.passes.schedule.schedule import Buffer, Kernel, Loop, Schedule, is_immediate, kernels

# Bounds the compile time of one kernel, and the recursion that generates it.
_MAX_NODES = 160
# A value made from indices and literals in this many operations is cheaper to compute than to load.
_MAX_FREE_OPERATIONS = 8
# Along a shorter axis, an anchor's scattered writes cost less than a transposition afterwards.
_MIN_TRANSPOSED_SIZE = 8


@dataclass(frozen=True)
class _Use:
    """How a kernel reads a tensor."""

    kernel: Kernel
    path: tuple[Tensor, ...] = ()  # The nodes above that change the index.
    once: bool = True  # No element is needed much more than once.
    rearranged: bool = True  # Each element maps to exactly one of the kernel's results.
    in_memory: bool = False  # An anchor needs its address.

    @property
    def reshapes(self) -> int:
        return sum(x.op is views.RESHAPE for x in self.path)


def fuse(
    outputs: Sequence[Tensor], layouts: Layouts, origins: Origins, *, merge: bool = True
) -> Schedule:
    """Without `merge`, every computing primitive gets a kernel of its own."""
    roots = _own_buffers(outputs, layouts)
    for output, root in zip(outputs, roots, strict=True):
        origins.replace(output, root)
    origins.set_final_graph(roots)
    schedule = _Fusion(roots, layouts, merge).run()
    attribute_nodes(list(kernels(schedule.items)), origins)
    return schedule


def _own_buffers(outputs: Sequence[Tensor], layouts: Layouts) -> list[Tensor]:
    """For each output, a tensor of its own whose buffer holds that output in row-major order."""
    roots: dict[Tensor, None] = {}
    for number, output in enumerate(outputs):
        root, index = views.base(output), fresh_index(output.shape)
        is_computed = not (root.foldable or root.op.role is Role.LEAF or root.op is loops.RESULT)
        is_whole = root.size == output.size and root not in roots
        if not (
            is_computed
            and is_whole
            and layouts.offset(output, index) == views.flatten_index(index, output.shape)
        ):
            root = node(
                _COPY,
                [_transposed_afterwards(output, layouts)],
                output.dtype,
                output.shape,
                output=number,
            )
        roots[root] = None
    return list(roots)


def _transposed_afterwards(output: Tensor, layouts: Layouts) -> Tensor:
    """Let an anchor write in its own order. Transposing afterwards beats a scatter from it."""
    order = layouts.order(output)
    axes = [axis for axis in order if output.shape[axis] != 1]
    if not axes or axes[-1] == max(axes):
        return output
    if min(typical(output.shape[axis]) for axis in (axes[-1], max(axes))) < _MIN_TRANSPOSED_SIZE:
        return output
    below = topological([output], lambda x: x.op.role not in (Role.SCALAR, Role.VIEW))
    if not any(x.op.role is Role.ANCHOR and x.op.takes_epilogue and not x.foldable for x in below):
        return output
    return views.store(output.permute(order)).permute([order.index(a) for a in range(output.rank)])


# Unlike `STORE`, it has no value to fold: an output is written on every call.
_COPY = replace(views.STORE, name="copy", evaluate=None)


def _is_leaf(tensor: Tensor) -> bool:
    if tensor.op is leaves.INDEX:
        return False
    return tensor.op.role is Role.LEAF or (tensor.foldable and not tensor.op.is_plain_view)


class _Fusion:
    def __init__(self, roots: list[Tensor], layouts: Layouts, merge: bool) -> None:
        self.roots, self.layouts, self.merge = roots, layouts, merge
        self.order = topological(roots, _is_leaf)
        self.uses: dict[Tensor, dict[_Use, None]] = defaultdict(dict)
        self.buffers: dict[Tensor, Buffer] = {}
        self.items: dict[Tensor, list[Kernel | Loop]] = {}
        self.loop_buffers: dict[tuple[LoopTag, int], Buffer] = {}
        self.tags: dict[Tensor, frozenset[LoopTag]] = {}
        self.operations: dict[Tensor, float] = {}
        for tensor in self.order:
            self._note_loops_and_cost(tensor)

    def _note_loops_and_cost(self, tensor: Tensor) -> None:
        """Note the loops that `tensor` changes with, and its cost if it needs no memory."""
        inputs = () if _is_leaf(tensor) else tensor.inputs
        tags = frozenset(loops.counted_by(tensor)).union(*(self.tags[x] for x in inputs))
        if tensor.op is loops.CARRIED:
            tags |= {tensor.attrs["tag"]}
        elif tensor.op is loops.LOOP:
            tags -= {tensor.attrs["tag"]}
        self.tags[tensor] = tags
        if _is_leaf(tensor) or not (tensor.op.is_plain_view or tensor.op.role is Role.SCALAR):
            self.operations[tensor] = 0 if is_immediate(tensor) else float("inf")
        else:
            below = sum(self.operations[x] for x in inputs)
            self.operations[tensor] = below + (not tensor.op.is_plain_view)

    def _loop_of(self, tensor: Tensor) -> LoopTag | None:
        return max(self.tags[tensor], key=lambda tag: tag.number, default=None)

    def run(self) -> Schedule:
        roots = set(self.roots)
        for tensor in reversed(self.order):
            uses = list(self.uses.pop(tensor, ()))
            if tensor.op is loops.LOOP:
                self._add_loop(tensor)
            elif tensor.op in (loops.RESULT, loops.CARRIED):
                if not is_immediate(tensor):
                    self.buffers[tensor] = self._variable(tensor)
            elif _is_leaf(tensor):
                if not is_immediate(tensor):
                    self.buffers[tensor] = _row_major(tensor)
            elif tensor not in roots and self._can_inline(tensor, uses):
                for use in uses:
                    self._inline(tensor, use)
            elif tensor.foldable:
                self.buffers[tensor] = _row_major(tensor)  # A constant, which no kernel may write.
            else:
                self._store(tensor)
        return Schedule(self._arrange(), self.buffers, [self.buffers[root] for root in self.roots])

    def _can_inline(self, tensor: Tensor, uses: list[_Use]) -> bool:
        if tensor.op is views.RESHAPE and any(use.reshapes >= views.MAX_RESHAPES for use in uses):
            return False
        if tensor.op.is_plain_view:
            return all(len(use.kernel.inlined) < 2 * _MAX_NODES for use in uses)
        if tensor.op.role is Role.STORED or not self.merge or any(use.in_memory for use in uses):
            return False
        if self.operations[tensor] <= _MAX_FREE_OPERATIONS:
            return True
        use = uses[0]
        if len(uses) > 1 or len(use.kernel.inlined) >= _MAX_NODES:
            return False
        if use.kernel.loop is not self._loop_of(tensor):
            return False
        if tensor.op.role is Role.ANCHOR:
            return use.rearranged and tensor.op.takes_epilogue and use.kernel.anchor is None
        # A single element is computed outside the kernel's loops, however often it is needed.
        return use.once or tensor.size == 1

    def _inline(self, tensor: Tensor, use: _Use) -> None:
        use.kernel.inlined.add(tensor)
        role = tensor.op.role
        if role is Role.ANCHOR:
            use.kernel.anchor, use.kernel.path = tensor, use.path
        for number, x in enumerate(tensor.inputs):
            if role is Role.ANCHOR:
                in_memory = number in tensor.op.in_memory
                inner = _Use(use.kernel, (tensor,), rearranged=False, in_memory=in_memory)
            elif role is Role.VIEW and number == 0:
                exact = views.is_rearrangement(tensor)
                once = use.once and (
                    exact or tensor.op is views.PAD or typical(tensor.size) <= typical(x.size)
                )
                inner = _Use(
                    use.kernel, (*use.path, tensor), once, use.rearranged and exact, use.in_memory
                )
            else:
                inner = use
            self.uses[x][inner] = None

    def _store(self, tensor: Tensor) -> None:
        buffer = self.buffers[tensor] = Buffer(
            tensor.dtype, tensor.shape, self.layouts.order(tensor)
        )
        loop = self._loop_of(tensor)
        if tensor.op.role is not Role.STORED:
            kernel = Kernel(tensor, tensor, buffer, 0, loop)
            self.items[tensor] = [kernel]
            self._inline(tensor, _Use(kernel))
            return
        corner: list[Dim] = [0] * tensor.rank
        self.items[tensor] = []
        for piece in tensor.inputs:
            self._write(piece, tensor, buffer, buffer.offset(corner), loop)
            if tensor.op is views.CONCAT:
                corner[tensor.attrs["axis"]] += piece.shape[tensor.attrs["axis"]]

    def _write(
        self, value: Tensor, stored: Tensor, target: Buffer, start: Dim, loop: LoopTag | None
    ) -> None:
        kernel = Kernel(value, stored, target, start, loop)
        self.uses[value][_Use(kernel)] = None
        self.items[stored].append(kernel)

    def _variable(self, tensor: Tensor) -> Buffer:
        owner = tensor if tensor.op is loops.CARRIED else tensor.inputs[0]
        key = (owner.attrs["tag"], tensor.attrs["position"])
        return self.loop_buffers.setdefault(key, _row_major(tensor))

    def _add_loop(self, tensor: Tensor) -> None:
        parts, tag = LoopParts.of(tensor), tensor.attrs["tag"]
        states = [
            (self.loop_buffers.setdefault((tag, number), _row_major(x)), _row_major(x))
            for number, x in enumerate(parts.initial)
        ]
        tested = tensor.attrs["while_state"]
        loop = Loop(
            tag, tensor.attrs["trips"], states, None if tested is None else states[tested][0]
        )
        self.items[tensor] = []
        for initial, following, buffers in zip(parts.initial, parts.following, states, strict=True):
            self._write(initial, tensor, buffers[0], 0, self._loop_of(tensor))
            self._write(following, tensor, buffers[1], 0, tag)
        for number, x in enumerate(parts.stacked, len(states)):
            shape = (loop.trips, *x.shape)
            unread = Buffer(x.dtype, shape, tuple(range(len(shape))))
            stack = self.loop_buffers.get((tag, number), unread)
            self._write(x, tensor, stack, 0, tag)
        self.items[tensor].append(loop)

    def _arrange(self) -> list[Kernel | Loop]:
        bodies: dict[LoopTag | None, list[Kernel | Loop]] = defaultdict(list)
        for tensor in self.order:
            for item in self.items.get(tensor, ()):
                if isinstance(item, Loop):
                    item.body = bodies[item.tag]
                    bodies[self._loop_of(tensor)].append(item)
                elif item.value.size != 0:
                    bodies[item.loop].append(item)
        for kernel in kernels(bodies[None]):
            read = (x for x in kernel.nodes if x not in kernel.inlined and x in self.buffers)
            kernel.buffers = {x: self.buffers[x] for x in read}
        return bodies[None]


def _row_major(tensor: Tensor) -> Buffer:
    return Buffer(tensor.dtype, tensor.shape, tuple(range(tensor.rank)))
