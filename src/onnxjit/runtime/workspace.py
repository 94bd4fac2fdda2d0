"""The memory and state of one running call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnxjit.base import forking
from onnxjit.base.dtypes import Array
from onnxjit.base.errors import Fail, OnnxJitError, translated
from onnxjit.runtime import memory
from onnxjit.runtime.abi import CONTEXT_BYTES, FIELD_BYTES, CallContext, CallResult, Status
from onnxjit.runtime.linker import LinkedPlan
from onnxjit.runtime.output_pool import OutputPool
from onnxjit.runtime.plan import Launch, Plan
from onnxjit.runtime.thread_pool import Workers

_INITIAL_BYTES = 1 << 14
_MAX_NAMED_NODES = 4


class Workspace:
    """Serves one call at a time, and is kept for the next so that its pages stay mapped."""

    def __init__(self, threads: int) -> None:
        self.array = memory.allocate(_INITIAL_BYTES)
        self.context = self.array[:CONTEXT_BYTES].view(np.int64)
        self.context[:] = 0
        self.context[CallContext.THREAD_LIMIT] = threads
        self._output_pool = OutputPool()
        self.context[CallContext.HOST_DATA] = id(self._output_pool)

    def assign(self, workers: Workers) -> None:
        """Needed before the first call."""
        self._workers = workers
        self.context[CallContext.POOL] = workers.pool.address
        self.context[CallContext.SPIN_NANOSECONDS] = workers.spin_nanoseconds

    def call(self, linked: LinkedPlan, arrays: Sequence[Any]) -> list[Array] | None:
        """Run a plan. Returns None if its guards do not admit `arrays`."""
        try:
            while isinstance(result := linked.enter(self.array, *arrays), int):
                if result == CallResult.STOPPED:
                    raise self.failure(linked.plan)
                self._grow(result)
        except MemoryError as error:
            raise self._blame_heaviest(linked.plan, translated(error)) from None
        return result

    def call_host(
        self,
        origin: str,
        function: Callable[..., Any],
        inputs: Sequence[Any],
        nodes: tuple[str, ...] = (),
    ) -> Any:
        """Run a host operator, or a device's `nodes`. A profile times what passes through here."""
        return function(*inputs)

    def cancel(self) -> None:
        """Stop the running call, from any thread. Every later call fails too."""
        with forking.FORK_LOCK:
            self.context[CallContext.STATUS] = Status.CANCELLED

    def check_running(self) -> None:
        if self.context[CallContext.STATUS]:
            raise _terminated()

    def _grow(self, size: int) -> None:
        try:
            # Room to spare, so that a slowly growing cache does not move it on every call.
            array = memory.allocate(size + size // 4)
        except (MemoryError, ValueError):
            raise MemoryError(f"cannot allocate {size:,} bytes of scratch memory") from None
        with forking.FORK_LOCK:
            array[:CONTEXT_BYTES] = self.array[:CONTEXT_BYTES]
            self.array, self.context = array, array[:CONTEXT_BYTES].view(np.int64)

    def failure(self, plan: Plan) -> OnnxJitError:
        """The error of the call that has just failed. The workspace is of no further use."""
        context = self.context.tolist()
        if context[CallContext.STATUS] == Status.TOO_LARGE:
            return self._blame_heaviest(plan, Fail("these inputs make a tensor that is too large"))
        if context[CallContext.STATUS] != Status.CHECK_FAILED:
            return _terminated()
        launch = plan.commands[context[CallContext.CHECK_COMMAND]]
        assert isinstance(launch, Launch)
        failure = launch.failures[context[CallContext.CHECK]]
        return failure.found(context[CallContext.CHECK_VALUE], context[CallContext.CHECK_LIMIT])

    def _blame_heaviest(self, plan: Plan, error: OnnxJitError) -> OnnxJitError:
        """A size that cannot be had comes from the kernel with the most work."""
        launches = [each for each in plan.commands if isinstance(each, Launch) and each.origins]
        table_end = CONTEXT_BYTES + FIELD_BYTES * len(plan.arguments)
        if not launches or self.array.size < table_end:
            return error
        arguments = self.array[CONTEXT_BYTES:table_end].view(np.int64)
        heaviest = max(launches, key=lambda launch: arguments[launch.work])
        return error.within(", ".join(heaviest.origins[:_MAX_NAMED_NODES]))


def _terminated() -> Fail:
    return Fail("the run was stopped, because its terminate flag is set")
