"""The generated function through which Python runs every plan.

It is a built-in function that reads its arguments' array structures itself, so a call costs no
Python beyond the call. See `runtime.plan` for the frame, and `LinkedPlan` for the results.
"""

from __future__ import annotations

from functools import cache

from llvmlite import ir

from onnxjit.backends.cpu.native import batch_split, executor, thread_pool
from onnxjit.backends.cpu.native.executor import aligned
from onnxjit.backends.cpu.native.thread_pool import CELLS
from onnxjit.base.dtypes import INT32, INT64, UINT8
from onnxjit.codegen.isa.target import Target
from onnxjit.codegen.llvm.builder import Builder, Module
from onnxjit.codegen.llvm.object_code import assemble
from onnxjit.codegen.llvm.values import Pointer, Value, llvm_type
from onnxjit.passes.dump import Dump
from onnxjit.runtime import abi
from onnxjit.runtime.abi import CallContext, GuardResult, PlanHeader, PortField, Slot, Status
from onnxjit.runtime.native import ENTRY

# NumPy's array structure, in 64-bit words. The type is the last word of Python's object header.
_HEADER = object.__basicsize__ // 8
_TYPE = _HEADER - 1
_DATA, _RANK, _SIZES, _, _BASE, _DESCRIPTOR, _FLAGS = range(_HEADER, _HEADER + 7)
_ROW_MAJOR_AND_ALIGNED, _WRITABLE = 0x101, 0x400
# From this size on, the C library tends to give memory back to the system.
_MIN_RECYCLED_BYTES = 128 << 10

# In estimated cycles. Below the first, waiting to get the GIL back could cost more than the call.
_WORK_WORTH_RELEASING = 20_000
_WORK_WORTH_WAKING = 60_000


@cache
def launcher_code(target: Target) -> bytes:
    module = Module(target)
    thread_pool.emit(module)
    batch_split.emit(module)
    executor.emit(module)
    with Builder(module, ENTRY, [CELLS, CELLS, INT64], INT64) as code:
        _Entry(code).emit()
    return assemble(module, "launcher", Dump()).code


class _Entry:
    def __init__(self, code: Builder) -> None:
        self.code = code
        holder, self.arguments, self.argument_count = code.arguments
        self.table = holder[_DATA].as_pointer(INT64)
        workspace = self.arguments[0].as_pointer(INT64)
        self.context = workspace[_DATA].as_pointer(INT64)
        self.capacity = workspace[_SIZES].as_pointer(INT64)[0]
        self.frame = executor.frame_of(self.context)

    def emit(self) -> None:
        code, table, context = self.code, self.table, self.context
        self._miss_if(self.argument_count.not_equals(table[PlanHeader.INPUT_COUNT] + 1))
        used = executor.head_bytes(table)
        self._answer_if(used > self.capacity, used)
        code.call(
            "memcpy", INT64, self.frame, table[PlanHeader.FRAME], table[PlanHeader.FRAME_CELLS] * 8
        )
        self._read_inputs()
        verdict = code.call(table[PlanHeader.SIZES], INT64, self.frame)
        self._miss_if(verdict.equals(GuardResult.MISS))
        with code.if_then(verdict.equals(GuardResult.TOO_LARGE)):
            context[CallContext.STATUS] = Status.TOO_LARGE
        self._answer_if(context[CallContext.STATUS].not_equals(Status.RUNNING), 0)
        self._place_scratch(used)
        results = self._allocate_outputs()
        self._run()
        with code.if_then(context[CallContext.STATUS].equals(Status.RUNNING)):
            code.ret(results)
        code.call("Py_DecRef", None, results)
        self._answer_if(context[CallContext.RAISED].equals(0), 0)

    def _imported(self, name: str) -> Value:
        module = self.code.module.llvm
        symbol = module.globals.get(name) or ir.GlobalVariable(module, ir.IntType(8), name)
        return self.code.effect(INT64, 1, lambda code: code.ptrtoint(symbol, llvm_type(INT64)))

    def _miss_if(self, condition: Value) -> None:
        with self.code.if_then(condition):
            none = self._imported("onnxjit_none")
            self.code.call("Py_IncRef", None, none)
            self.code.ret(none)

    def _answer_if(self, condition: Value, number: Value | int) -> None:
        with self.code.if_then(condition):
            self.code.ret(self.code.call("PyLong_FromLongLong", INT64, number))

    def _port(self, field: PlanHeader, number: Value) -> tuple[Pointer, Pointer]:
        port = self.table[field].as_pointer(INT64) + number * len(PortField)
        return port, self.frame + port[PortField.CELL]

    def _read_inputs(self) -> None:
        code = self.code
        with code.loop(0, self.table[PlanHeader.INPUT_COUNT]) as number:
            port, cells = self._port(PlanHeader.INPUTS, number)
            array = self.arguments[number + 1].as_pointer(INT64)
            self._miss_if(array[_TYPE].not_equals(self._imported("onnxjit_array_type")))
            rank, flags = ((array + f).cast(INT32)[0].convert(INT64) for f in (_RANK, _FLAGS))
            self._miss_if(
                array[_DESCRIPTOR].not_equals(port[PortField.DESCRIPTOR])
                | rank.not_equals(port[PortField.RANK])
                | (flags & _ROW_MAJOR_AND_ALIGNED).not_equals(_ROW_MAJOR_AND_ALIGNED)
            )
            cells[0] = array[_DATA]
            with code.loop(0, rank) as axis:
                cells[axis + 1] = array[_SIZES].as_pointer(INT64)[axis]

    def _place_scratch(self, used: Value) -> None:
        code, context, frame = self.code, self.context, self.frame
        count = (frame[Slot.WORK] < _WORK_WORTH_WAKING).select(1, context[CallContext.THREAD_LIMIT])
        stride = aligned(frame[Slot.THREAD_BYTES]) + abi.WORKER_SLOT_BYTES
        context[CallContext.FRAME], context[CallContext.THREADS] = frame.address(), count
        context[CallContext.TABLE] = self.table.address()
        context[CallContext.SEATS], context[CallContext.SEAT_STRIDE] = (
            context.address() + used,
            stride,
        )
        total, spare = (
            code.variable(used + stride * count),
            (context.cast(UINT8) + used).cast(INT64),
        )
        part = code.variable(0)
        with code.if_then(frame[Slot.ROWS] > 1):
            self._answer_if(used * 2 > self.capacity, used * 2)
            part.set(batch_split.choose(code, context, spare))
        end, iterations = self.table[PlanHeader.SCRATCH_COUNT], frame[Slot.MAX_ITERATIONS]
        first_private = (part.get() > 0).select(0, end - frame[Slot.PRIVATE_COUNT])
        executor.place_scratch(context, self.table, total, 0, first_private)
        # A thread's private room has a context, a frame, a seat, and then the buffers.
        start = total.get()
        total.set(start + (iterations > 0).select(used + stride, part.get()))
        executor.place_scratch(context, self.table, total, end - frame[Slot.PRIVATE_COUNT], end)
        room = total.get() - start
        context[CallContext.PRIVATE], context[CallContext.PRIVATE_STRIDE] = (
            context.address() + start,
            room,
        )
        total.set(start + room * (iterations + frame[Slot.PARTS] < count).select(1, count))
        self._answer_if(total.get() > self.capacity, total.get())

    def _allocate_outputs(self) -> Value:
        code, count = self.code, self.table[PlanHeader.OUTPUT_COUNT]
        results = code.call("PyList_New", INT64, count)
        with code.if_then(results.equals(0)):
            code.ret(0)
        with code.loop(0, count) as number:
            port, cells = self._port(PlanHeader.OUTPUTS, number)
            owner, data = code.variable(0), code.variable(0)
            with code.if_then((size := self._bytes_of(port, cells)) >= _MIN_RECYCLED_BYTES):
                owner.set(self._recycled(port, size))
                with code.if_then(owner.get().equals(0)):
                    code.call("Py_DecRef", None, results)
                    code.ret(0)
                data.set(owner.get().as_pointer(INT64)[_DATA])
            # NumPy takes over a reference to the descriptor.
            code.call("Py_IncRef", None, port[PortField.DESCRIPTOR])
            kind, rank = self._imported("onnxjit_array_type"), port[PortField.RANK].convert(INT32)
            flags = owner.get().equals(0).select(0, code.constant(_WRITABLE, INT32))
            rest = (cells + 1, 0, data.get(), flags, 0)
            array = code.call(
                "onnxjit_new_array", INT64, kind, port[PortField.DESCRIPTOR], rank, *rest
            )
            with code.if_then(array.equals(0)):
                code.call("Py_DecRef", None, owner.get())
                code.call("Py_DecRef", None, results)
                code.ret(0)
            array.as_pointer(INT64)[_BASE] = owner.get()
            cells[0] = array.as_pointer(INT64)[_DATA]
            code.call("PyList_SetItem", INT32, results, number, array)
        return results

    def _bytes_of(self, port: Pointer, cells: Pointer) -> Value:
        size = self.code.variable(port[PortField.ITEM_BYTES])
        with self.code.loop(0, port[PortField.RANK]) as axis:
            size.set(size.get() * cells[axis + 1])
        return size.get()

    def _recycled(self, port: Pointer, size: Value) -> Value:
        """A new reference to an array of bytes, or null with an exception set."""
        code, lent = self.code, self.code.variable(0)
        numbers = [code.call("PyLong_FromLongLong", INT64, n) for n in (port.address(), size)]
        with code.if_then(numbers[0].not_equals(0) & numbers[1].not_equals(0)):
            arguments = code.stack(INT64, 2)
            arguments[0], arguments[1] = numbers
            recycler = self.context[CallContext.RECYCLER]
            lent.set(code.call("PyObject_Vectorcall", INT64, recycler, arguments, 2, 0))
        for number in numbers:
            code.call("Py_DecRef", None, number)
        return lent.get()

    def _run(self) -> None:
        code, context = self.code, self.context
        for field in (CallContext.THREAD_STATE, CallContext.WORK_SINCE_POLL, CallContext.LAST_POLL):
            context[field] = 0
        context[CallContext.ROOT], context[CallContext.COPIES] = context.address(), 1
        releases = self.frame[Slot.WORK] >= _WORK_WORTH_RELEASING
        with code.if_then(releases):
            context[CallContext.THREAD_STATE] = code.call("PyEval_SaveThread", INT64)
        code.call(executor.STEPS, None, context, 0, self.table[PlanHeader.STEP_COUNT])
        with code.if_then(releases):
            code.call("PyEval_RestoreThread", None, context[CallContext.THREAD_STATE])
