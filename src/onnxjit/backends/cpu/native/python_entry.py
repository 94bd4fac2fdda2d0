"""The built-in function through which Python runs every plan: the host of the C interface.

No other generated code knows CPython or NumPy. It reads the structures of its arrays itself, so a
call costs no Python beyond the call. `runtime.native` loads it, and `LinkedPlan` lists its results.
"""

from __future__ import annotations

from functools import cache

from llvmlite import ir

from onnxjit.backends.cpu.native import workspace
from onnxjit.backends.cpu.native.c_interface import executor_module
from onnxjit.backends.cpu.native.workspace import STRUCT
from onnxjit.base.dtypes import INT32, INT64
from onnxjit.codegen.isa.target import Target
from onnxjit.codegen.llvm.builder import Builder, Module
from onnxjit.codegen.llvm.object_code import assemble
from onnxjit.codegen.llvm.values import Pointer, Value, llvm_type
from onnxjit.passes.dump import Dump
from onnxjit.runtime import abi, native
from onnxjit.runtime.abi import ArgumentSlot, CallContext, CallResult, PlanHeader, PortField

_CHECK_SIGNALS = "onnxjit_python_check_signals"

# NumPy's array structure, in 64-bit words. The type is the last word of Python's object header.
_OBJECT_WORDS = object.__basicsize__ // abi.FIELD_BYTES
_TYPE = _OBJECT_WORDS - 1
_DATA, _RANK, _SIZES, _, _BASE, _DESCRIPTOR, _FLAGS = range(_OBJECT_WORDS, _OBJECT_WORDS + 7)
_ROW_MAJOR_AND_ALIGNED, _WRITABLE = 0x101, 0x400
# From this size on, the C library tends to give memory back to the system.
_MIN_POOLED_BYTES = 128 << 10


@cache
def launcher_code(target: Target) -> bytes:
    """The executor and Python's entry to it, as one object."""
    module = executor_module(target)
    _emit_check_signals(module)
    with Builder(module, native.ENTRY, [STRUCT, STRUCT, INT64], INT64) as builder:
        _Entry(builder).emit()
    return assemble(module, "launcher", Dump()).code


def _emit_check_signals(module: Module) -> None:
    """The poll function. It takes the GIL back to run signal handlers, which may raise."""
    with Builder(module, _CHECK_SIGNALS, [INT64], INT64) as builder:
        [thread_state] = builder.arguments
        builder.call("PyEval_RestoreThread", None, thread_state)
        has_raised = builder.call("PyErr_CheckSignals", INT32)
        builder.call("PyEval_SaveThread", INT64)
        builder.ret(has_raised.convert(INT64))


class _Entry:
    """Its `self` is an array with the plan's header. It gets a workspace, and then the inputs."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        header_array, self.objects, self.object_count = builder.arguments
        self.header = header_array[_DATA].as_pointer(INT64)
        self.workspace_array = self.objects[0].as_pointer(INT64)
        self.context = self.workspace_array[_DATA].as_pointer(INT64)
        self.arguments = workspace.arguments_of(self.context)

    def emit(self) -> None:
        builder, header, context = self.builder, self.header, self.context
        self._miss_if(self.object_count.not_equals(header[PlanHeader.INPUT_COUNT] + 1))
        workspace_bytes = self.workspace_array[_SIZES].as_pointer(INT64)[0]
        self._return_unless_ok(builder.call(abi.BEGIN, INT64, header, context, workspace_bytes))
        self._read_inputs()
        self._return_unless_ok(builder.call(abi.PREPARE, INT64, context))
        outputs = self._allocate_outputs()
        with builder.if_then(self._execute().equals(CallResult.OK)):
            builder.ret(outputs)
        builder.call("Py_DecRef", None, outputs)
        # Null passes on the exception of a signal handler.
        with builder.if_then(builder.call("PyErr_Occurred", INT64).not_equals(0)):
            builder.ret(0)
        builder.ret(self._new_int(CallResult.STOPPED))

    def _imported(self, name: str) -> Value:
        """The address that the loader has given to `name`."""
        module = self.builder.module.llvm
        symbol = module.globals.get(name) or ir.GlobalVariable(module, ir.IntType(8), name)
        return self.builder.effect(INT64, 1, lambda raw: raw.ptrtoint(symbol, llvm_type(INT64)))

    def _new_int(self, number: Value | int) -> Value:
        return self.builder.call("PyLong_FromLongLong", INT64, number)

    def _miss_if(self, condition: Value) -> None:
        with self.builder.if_then(condition):
            none = self._imported(native.NONE)
            self.builder.call("Py_IncRef", None, none)
            self.builder.ret(none)

    def _return_unless_ok(self, result: Value) -> None:
        with self.builder.if_then(result.not_equals(CallResult.OK)):
            self._miss_if(result.equals(CallResult.MISS))
            self.builder.ret(self._new_int(result))

    def _raise_if_null(self, made: Value, *owned: Value) -> None:
        """Pass on the exception that came with a null, and drop the references in `owned`."""
        with self.builder.if_then(made.equals(0)):
            for each in owned:
                self.builder.call("Py_DecRef", None, each)
            self.builder.ret(0)

    def _port(self, ports: PlanHeader, number: Value) -> tuple[Pointer, Pointer]:
        """A port, and its argument slots: the address, and then the sizes."""
        port = workspace.port_of(self.header, ports, number)
        return port, self.arguments + port[PortField.SLOT]

    def _read_inputs(self) -> None:
        builder = self.builder
        with builder.loop(0, self.header[PlanHeader.INPUT_COUNT]) as number:
            port, slots = self._port(PlanHeader.INPUTS, number)
            array = self.objects[number + 1].as_pointer(INT64)
            self._miss_if(array[_TYPE].not_equals(self._imported(native.ARRAY_TYPE)))
            rank = (array + _RANK).cast(INT32)[0].convert(INT64)
            flags = (array + _FLAGS).cast(INT32)[0].convert(INT64)
            self._miss_if(
                array[_DESCRIPTOR].not_equals(port[PortField.HOST_TYPE])
                | rank.not_equals(port[PortField.RANK])
                | (flags & _ROW_MAJOR_AND_ALIGNED).not_equals(_ROW_MAJOR_AND_ALIGNED)
            )
            slots[0] = array[_DATA]
            with builder.loop(0, rank) as axis:
                slots[axis + 1] = array[_SIZES].as_pointer(INT64)[axis]

    def _allocate_outputs(self) -> Value:
        """Returns a new list of them."""
        builder, count = self.builder, self.header[PlanHeader.OUTPUT_COUNT]
        outputs = builder.call("PyList_New", INT64, count)
        self._raise_if_null(outputs)
        with builder.loop(0, count) as number:
            port, slots = self._port(PlanHeader.OUTPUTS, number)
            size = self._bytes_of(port, slots)
            # These stay 0 for a small output, whose memory NumPy allocates.
            owner, data = builder.variable(0), builder.variable(0)
            flags = builder.variable(0, INT32)
            with builder.if_then(size >= _MIN_POOLED_BYTES):
                owner.set(self._borrow_from_pool(port, size))
                self._raise_if_null(owner.get(), outputs)
                data.set(owner.get().as_pointer(INT64)[_DATA])
                flags.set(_WRITABLE)
            array = self._new_array(port, slots + 1, data.get(), flags.get())
            self._raise_if_null(array, owner.get(), outputs)
            array.as_pointer(INT64)[_BASE] = owner.get()
            slots[0] = array.as_pointer(INT64)[_DATA]
            builder.call("PyList_SetItem", INT32, outputs, number, array)
        return outputs

    def _bytes_of(self, port: Pointer, slots: Pointer) -> Value:
        size = self.builder.variable(port[PortField.ITEM_BYTES])
        with self.builder.loop(0, port[PortField.RANK]) as axis:
            size.set(size.get() * slots[axis + 1])
        return size.get()

    def _new_array(self, port: Pointer, sizes: Pointer, data: Value, flags: Value) -> Value:
        descriptor, rank = port[PortField.HOST_TYPE], port[PortField.RANK].convert(INT32)
        # NumPy takes over a reference to the descriptor.
        self.builder.call("Py_IncRef", None, descriptor)
        array_type, strides, prototype = self._imported(native.ARRAY_TYPE), 0, 0
        parameters = (array_type, descriptor, rank, sizes, strides, data, flags, prototype)
        return self.builder.call(native.NEW_ARRAY, INT64, *parameters)

    def _borrow_from_pool(self, port: Pointer, size: Value) -> Value:
        """Call the `OutputPool`. Gives a new reference to an array of bytes, or null."""
        builder, lent = self.builder, self.builder.variable(0)
        key, byte_count = self._new_int(port.address()), self._new_int(size)
        with builder.if_then(key.not_equals(0) & byte_count.not_equals(0)):
            objects = builder.stack(INT64, 2)
            objects[0], objects[1] = key, byte_count
            output_pool = self.context[CallContext.HOST_DATA]
            lent.set(builder.call("PyObject_Vectorcall", INT64, output_pool, objects, 2, 0))
        builder.call("Py_DecRef", None, key)
        builder.call("Py_DecRef", None, byte_count)
        return lent.get()

    def _execute(self) -> Value:
        builder, context = self.builder, self.context
        context[CallContext.POLL] = 0
        min_work = builder.target.tuning.threads.min_work_to_release_gil
        releases_gil = self.arguments[ArgumentSlot.WORK] >= min_work
        with builder.if_then(releases_gil):
            # Python runs signal handlers only in its main thread.
            main_thread = self._imported(native.MAIN_THREAD).as_pointer(INT64)[0]
            thread = builder.call("PyThread_get_thread_ident", INT64)
            with builder.if_then(thread.equals(main_thread)):
                context[CallContext.POLL] = builder.function_address(_CHECK_SIGNALS)
            context[CallContext.POLL_ARGUMENT] = builder.call("PyEval_SaveThread", INT64)
        result = builder.call(abi.EXECUTE, INT64, context)
        with builder.if_then(releases_gil):
            builder.call("PyEval_RestoreThread", None, context[CallContext.POLL_ARGUMENT])
        return result
