"""The inferences that wait for a worker: a line for each model, and a fair choice between them."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import Any

from onnxjit.serve.models.model import Layout, Model
from onnxjit.serve.transport.promises import Promise

Feed = dict[str, Any]

# Past this size, copying inputs together costs about what sharing a run saves.
_MAX_BATCH_BYTES = 256 << 10
_BUSY_SECONDS = attrgetter("busy_seconds")


@dataclass(slots=True, eq=False)
class Job(Promise[list[Any]]):
    """One request's inference."""

    model: Model
    feed: Feed
    layout: Layout
    submitted: float
    withdraw: Callable[[Job], None]
    is_withdrawn: bool = False

    def abandon(self) -> None:
        self.withdraw(self)


@dataclass(slots=True, eq=False)
class Batch:
    """Jobs that share a run."""

    model: Model
    jobs: list[Job]
    key: Hashable = None  # Set if other jobs may join.
    size: int = 0
    # In place of jobs: this lets a run go on that has lent its worker.
    resume: Callable[[], None] | None = None


class Queue:
    def __init__(self, max_batch: int) -> None:
        self.size = 0  # In jobs.
        self._max_batch = max_batch
        self.lines: dict[Model, deque[Batch]] = {}
        self._open: dict[Hashable, Batch] = {}
        self._held: list[Batch] = []
        self._least_seconds = 0.0  # The `busy_seconds` of the waiting model that has had least.

    def add(self, job: Job) -> None:
        model, layout = job.model, job.layout
        self.size += 1
        key = (model, layout.row_shapes) if layout.rows else None
        batch = self._open.get(key)
        if (
            batch is not None
            and len(batch.jobs) < self._max_batch
            and batch.size + layout.size <= _MAX_BATCH_BYTES
        ):
            batch.jobs.append(job)
            batch.size += layout.size
            return
        batch = Batch(model, [job], key, layout.size)
        if key:
            self._open[key] = batch
        self._line(model).append(batch)

    def put_first(self, batches: Sequence[Batch]) -> None:
        for batch in reversed(batches):
            self._line(batch.model).appendleft(batch)
            self.size += len(batch.jobs)

    def hold(self, batch: Batch) -> None:
        """Keep a batch out of its line until `release`."""
        self._held.append(batch)
        self.size += len(batch.jobs)

    def release(self) -> None:
        held, self._held = self._held, []
        self.size -= sum(len(batch.jobs) for batch in held)
        self.put_first(held)

    def _line(self, model: Model) -> deque[Batch]:
        line = self.lines.get(model)
        if line is None:
            line = self.lines[model] = deque()
            # A model saves up no turns while it is idle.
            model.busy_seconds = max(model.busy_seconds, self._least_seconds)
        return line

    def take(self, runs: Counter[Model], admits: Callable[[Batch], bool]) -> Batch | None:
        """From the model with the fewest `runs` under way, and then with the least time so far."""
        models = sorted(self.lines, key=_BUSY_SECONDS)
        self._least_seconds = models[0].busy_seconds
        if runs:
            models.sort(key=runs.__getitem__)
        for model in models:
            batch = self.lines[model][0]
            if model not in runs or admits(batch):
                self._leave(batch)
                return batch
        return None

    def remove(self, job: Job) -> bool:
        """Returns whether the job was waiting."""
        for batch in chain(self.lines.get(job.model, ()), self._held):
            if job in batch.jobs:
                batch.jobs.remove(job)
                batch.size -= job.layout.size
                self.size -= 1
                if not batch.jobs:
                    self._leave(batch)
                return True
        return False

    def _leave(self, batch: Batch) -> None:
        self.size -= len(batch.jobs)
        if self._open.get(batch.key) is batch:
            del self._open[batch.key]
        if batch in self._held:
            self._held.remove(batch)
            return
        line = self.lines[batch.model]
        line.remove(batch)
        if not line:
            del self.lines[batch.model]

    def surplus(self, asking: Model) -> Job | None:
        """The latest job of another model, if that has most of those that wait."""
        for model in {*self.lines, *(batch.model for batch in self._held)} - {asking}:
            batches = chain(self._held, self.lines.get(model, ()))
            jobs = [job for batch in batches if batch.model is model for job in batch.jobs]
            if len(jobs) > max(1, self.size // 2):
                return jobs[-1]
        return None
