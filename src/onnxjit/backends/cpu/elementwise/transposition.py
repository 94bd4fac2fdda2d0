"""Transposes a block of memory, a square of registers at a time."""

from __future__ import annotations

from dataclasses import dataclass

from onnxjit.base import dtypes
from onnxjit.base.dtypes import INT64
from onnxjit.codegen.llvm.builder import Address, Builder, Module
from onnxjit.codegen.llvm.shuffles import transpose


@dataclass(frozen=True)
class Transposition:
    """Takes a source and a destination, each with its row stride, then the source's shape."""

    itemsize: int
    lanes: int

    @property
    def name(self) -> str:
        return f"onnxjit_transpose_{self.itemsize}x{self.lanes}"

    def emit(self, module: Module) -> None:
        element, lanes = Address(dtypes.integer(8 * self.itemsize, signed=False)), self.lanes
        parameters = (element, INT64, element, INT64, INT64, INT64)
        with Builder(module, self.name, parameters) as builder:
            source, source_stride, destination, destination_stride, rows, columns = (
                builder.arguments
            )
            with builder.if_then((rows < lanes) | (columns < lanes)):
                with builder.loop(0, columns) as column, builder.loop(0, rows) as row:
                    value = source[row * source_stride + column]
                    destination[column * destination_stride + row] = value
                builder.ret()
            with builder.loop(0, columns, lanes) as column, builder.loop(0, rows, lanes) as row:
                # The last square overlaps the one before it, so that none needs a mask.
                row, column = row.min(rows - lanes), column.min(columns - lanes)
                pointer, square = source + (row * source_stride + column), []
                for _ in range(lanes):
                    square.append(pointer.load(lanes))
                    pointer += source_stride
                pointer = destination + (column * destination_stride + row)
                for vector in transpose(square):
                    pointer.store(vector)
                    pointer += destination_stride
