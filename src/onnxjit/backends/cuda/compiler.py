"""The stages from a traced region to a plan."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxjit.backends.cuda.device.memory import DeviceBlock
from onnxjit.backends.cuda.device.stream import Stream
from onnxjit.backends.cuda.kernels import gemm
from onnxjit.backends.cuda.kernels.template import LoweringContext
from onnxjit.backends.cuda.lowering import CUDA_RULES
from onnxjit.backends.cuda.plan import Plan
from onnxjit.backends.cuda.plan_builder import CudaPlanBuilder
from onnxjit.ir import Tensor
from onnxjit.ir.evaluator import evaluate
from onnxjit.ir.origins import Origins
from onnxjit.ir.region import Region
from onnxjit.passes.dump import Dump
from onnxjit.passes.pipeline import schedule_region
from onnxjit.passes.schedule.layout import Layouts


class Compiler:
    """One for each session, whose plans share the weights on the device."""

    def __init__(self, stream: Stream, *, optimize: bool, deterministic: bool) -> None:
        self._stream, self._optimize, self._deterministic = stream, optimize, deterministic
        # Holding the tensors keeps them interned, so that a later trace finds the same objects.
        self._constants: dict[Tensor, DeviceBlock] = {}

    def compile(self, region: Region) -> Plan:
        dump, device = Dump(Origins(region.nodes)), self._stream.device

        def lower(outputs: Sequence[Tensor], layouts: Layouts) -> list[Tensor]:
            if self._optimize:
                outputs = gemm.join_siblings(outputs, dump)
            context = LoweringContext(self._stream.options, self._deterministic, layouts)
            return CUDA_RULES.apply(outputs, dump, context)

        with dump.origins.naming_failed_checks():
            schedule = schedule_region(region, lower, dump, optimize=self._optimize)
            with device:
                return CudaPlanBuilder(region, schedule, device, self._upload, dump).build()

    def _upload(self, tensor: Tensor) -> DeviceBlock:
        if tensor not in self._constants:
            array, stream = np.asarray(evaluate([tensor])[0], order="C"), self._stream
            block = stream.pool.allocate(array.nbytes)
            if array.size:
                with stream.lock:
                    stream.upload(block.address, array)
                    stream.wait()
            self._constants[tensor] = block
        return self._constants[tensor]
