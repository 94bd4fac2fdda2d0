"""The inferences that wait for a worker: a queue for each model, and a fair choice between them."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import Any

from onnxjit.serve.models.model import FeedInfo, ServedModel
from onnxjit.serve.transport.promises import Promise

Feed = dict[str, Any]

# Past this size, copying inputs together costs about what sharing a run saves.
_MAX_BATCH_BYTES = 256 << 10
_BUSY_SECONDS = attrgetter("busy_seconds")


@dataclass(slots=True, eq=False)
class Job(Promise[list[Any]]):
    """One request's inference."""

    model: ServedModel
    feed: Feed
    info: FeedInfo
    submitted: float
    withdraw: Callable[[Job], None]
    is_withdrawn: bool = False

    def abandon(self) -> None:
        self.withdraw(self)


@dataclass(slots=True, eq=False)
class Batch:
    """Jobs that share a run."""

    model: ServedModel
    jobs: list[Job]
    key: Hashable = None  # Set if other jobs may join.
    input_bytes: int = 0
    # Set in place of jobs: continues a run that gave up its worker while it compiled.
    resume: Callable[[], None] | None = None


class Queue:
    def __init__(self, max_batch: int) -> None:
        self.size = 0  # In jobs.
        self._max_batch = max_batch
        self.by_model: dict[ServedModel, deque[Batch]] = {}
        self._open: dict[Hashable, Batch] = {}  # The batches that later jobs may still join.
        self._held: list[Batch] = []  # Those that wait for a compilation to end.
        self._min_busy_seconds = 0.0  # The lowest `busy_seconds` among the waiting models.

    def add(self, job: Job) -> None:
        model, info = job.model, job.info
        self.size += 1
        key = (model, info.sample_shapes) if info.samples else None
        batch = self._open.get(key)
        if (
            batch is not None
            and len(batch.jobs) < self._max_batch
            and batch.input_bytes + info.input_bytes <= _MAX_BATCH_BYTES
        ):
            batch.jobs.append(job)
            batch.input_bytes += info.input_bytes
            return
        batch = Batch(model, [job], key, info.input_bytes)
        if key:
            self._open[key] = batch
        self._queue_of(model).append(batch)

    def put_first(self, batches: Sequence[Batch]) -> None:
        for batch in reversed(batches):
            self._queue_of(batch.model).appendleft(batch)
            self.size += len(batch.jobs)

    def hold(self, batch: Batch) -> None:
        """Keep a batch out of the queue until `release`."""
        self._held.append(batch)
        self.size += len(batch.jobs)

    def release(self) -> None:
        held, self._held = self._held, []
        self.size -= sum(len(batch.jobs) for batch in held)
        self.put_first(held)

    def _queue_of(self, model: ServedModel) -> deque[Batch]:
        queue = self.by_model.get(model)
        if queue is None:
            queue = self.by_model[model] = deque()
            # Otherwise a model that has long been idle would keep the workers until it caught up.
            model.busy_seconds = max(model.busy_seconds, self._min_busy_seconds)
        return queue

    def take(self, runs: Counter[ServedModel], admits: Callable[[Batch], bool]) -> Batch | None:
        """Remove and return the batch that should run next, if any may.

        It comes from the model with the fewest `runs` under way, and among those with the least
        worker time so far. A model that is running already also needs the consent of `admits`.
        """
        models = sorted(self.by_model, key=_BUSY_SECONDS)
        self._min_busy_seconds = models[0].busy_seconds
        if runs:
            models.sort(key=runs.__getitem__)
        for model in models:
            batch = self.by_model[model][0]
            if model not in runs or admits(batch):
                self._remove_batch(batch)
                return batch
        return None

    def remove(self, job: Job) -> bool:
        """Returns whether the job was waiting."""
        for batch in chain(self.by_model.get(job.model, ()), self._held):
            if job in batch.jobs:
                batch.jobs.remove(job)
                batch.input_bytes -= job.info.input_bytes
                self.size -= 1
                if not batch.jobs:
                    self._remove_batch(batch)
                return True
        return False

    def _remove_batch(self, batch: Batch) -> None:
        self.size -= len(batch.jobs)
        if self._open.get(batch.key) is batch:
            del self._open[batch.key]
        if batch in self._held:
            self._held.remove(batch)
            return
        queue = self.by_model[batch.model]
        queue.remove(batch)
        if not queue:
            del self.by_model[batch.model]

    def job_to_evict(self, asking: ServedModel) -> Job | None:
        """When the queue is full: the latest job of another model that fills over half of it."""
        for model in {*self.by_model, *(batch.model for batch in self._held)} - {asking}:
            batches = chain(self._held, self.by_model.get(model, ()))
            jobs = [job for batch in batches if batch.model is model for job in batch.jobs]
            if len(jobs) > max(1, self.size // 2):
                return jobs[-1]
        return None
