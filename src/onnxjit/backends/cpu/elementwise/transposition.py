"""Transposes a block of memory, a square of registers at a time."""

from __future__ import annotations

from dataclasses import dataclass

from onnxjit.base import dtypes
from onnxjit.base.dtypes import INT64
from onnxjit.codegen.llvm.builder import Address, Builder, Module
from onnxjit.codegen.llvm.shuffles import transpose


@dataclass(frozen=True)
class Transposition:
    """(source, its row stride, target, its row stride, the source's rows, its columns)."""

    itemsize: int
    lanes: int

    @property
    def name(self) -> str:
        return f"onnxjit_transpose_{self.itemsize}x{self.lanes}"

    def emit(self, module: Module) -> None:
        element, lanes = Address(dtypes.integer(8 * self.itemsize, signed=False)), self.lanes
        with Builder(module, self.name, [element, INT64, element, INT64, INT64, INT64]) as code:
            source, source_stride, target, target_stride, rows, columns = code.arguments
            with code.if_then((rows < lanes) | (columns < lanes)):
                with code.loop(0, columns) as column, code.loop(0, rows) as row:
                    target[column * target_stride + row] = source[row * source_stride + column]
                code.ret()
            with code.loop(0, columns, lanes) as column, code.loop(0, rows, lanes) as row:
                # The last square overlaps the one before it, so that none needs a mask.
                row, column = row.min(rows - lanes), column.min(columns - lanes)
                pointer, square = source + (row * source_stride + column), []
                for _ in range(lanes):
                    square.append(pointer.load(lanes))
                    pointer += source_stride
                pointer = target + (column * target_stride + row)
                for vector in transpose(square):
                    pointer.store(vector)
                    pointer += target_stride
