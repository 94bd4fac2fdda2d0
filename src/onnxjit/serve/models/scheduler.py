"""Shares the workers between models, and chooses the thread for each run.

No request is held back to fill a batch. Requests merge only with those that arrive in the same turn
of the event loop, or that are queued anyway because every worker is busy.

A run that must compile gives up its worker meanwhile. Other runs of that model that must compile
are postponed, and start again afterwards, so that they hold no threads.
"""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from onnxjit import RunOptions
from onnxjit.base import progress
from onnxjit.serve.config import Config
from onnxjit.serve.errors import ClientGone, QueueFull, TimedOut, for_client
from onnxjit.serve.models.model import FeedInfo, ServedModel
from onnxjit.serve.models.queues import Batch, Feed, Job, Queue
from onnxjit.serve.observability.metrics import Metrics
from onnxjit.serve.transport.promises import Handler, Threads

# A run this short stays on the event loop, where a worker would cost a large share of its time.
_MAX_INLINE_SECONDS = 0.001
# Other models can wait for a run this short.
_BRIEF_SECONDS = 0.1
# The loop turns to its sockets after running models for this long.
_TURN_SECONDS = 0.005


@dataclass(slots=True, eq=False)
class _RunningBatch:
    """A batch on a thread."""

    batch: Batch
    options: RunOptions = field(default_factory=RunOptions)
    since: float = 0.0  # When it got its worker.


class _Postponed(Exception):
    """Ends a run that must compile, and may not do so now."""


class Scheduler:
    def __init__(
        self, config: Config, metrics: Metrics, loaded: Callable[[], Collection[ServedModel]]
    ) -> None:
        self.queue = Queue(config.max_batch)
        self.running: set[_RunningBatch] = set()
        self.compiling: dict[ServedModel, _RunningBatch] = {}
        self._config, self._metrics, self._loaded = config, metrics, loaded
        self._loop = asyncio.get_running_loop()
        # As many runs may compile as may compute.
        self.threads = Threads("run", 2 * config.workers)
        self._runs: Counter[ServedModel] = Counter()  # Those in `running`.
        self._dispatch_is_due = False

    def submit(self, model: ServedModel, feed: Feed) -> Job:
        """Await the job at once, for the model's outputs. `feed` is in the model's order."""
        config, evicted = self._config, None
        if self.queue.size >= config.max_queue + config.workers - len(self.running):
            evicted = self.queue.job_to_evict(model)
            if evicted is None:
                raise QueueFull(config.max_queue)
            self.queue.remove(evicted)
        job = Job(model, feed, model.feed_info(feed), time.perf_counter(), self._withdraw)
        self.queue.add(job)
        self._dispatch_soon()
        if evicted:
            evicted.reject(QueueFull(config.max_queue))
        return job

    def stop_runs(self) -> None:
        for run in self._under_way():
            run.options.terminate = True

    def _under_way(self) -> list[_RunningBatch]:
        return [*self.running, *self.compiling.values()]

    def _withdraw(self, job: Job) -> None:
        """A shared run goes on for as long as one of its jobs is wanted."""
        job.is_withdrawn = True
        if not self.queue.remove(job):
            for run in self._under_way():
                if all(each.is_withdrawn for each in run.batch.jobs):
                    run.options.terminate = True
        self._dispatch_soon()
        job.reject(ClientGone())

    def _dispatch_soon(self) -> None:
        if not self._dispatch_is_due:
            self._dispatch_is_due = True
            self._loop.call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._dispatch_is_due = False
        deadline = time.perf_counter() + _TURN_SECONDS
        while self.queue.by_model and len(self.running) < self._config.workers:
            batch = self.queue.take(self._runs, self._admits_another)
            if batch is None:
                return
            if batch.resume:
                batch.resume()
            else:
                self._start(batch)
            if self.queue.by_model and time.perf_counter() > deadline:
                self._dispatch_soon()
                return

    def _admits_another(self, batch: Batch) -> bool:
        """A model that is running already leaves the last worker to the others, unless briefly."""
        if len(self.running) + 1 < self._config.workers:
            return True
        is_brief = batch.jobs and sum(job.info.seconds for job in batch.jobs) < _BRIEF_SECONDS
        return bool(is_brief) or all(model is batch.model for model in self._loaded())

    def _start(self, batch: Batch) -> None:
        model, jobs = batch.model, batch.jobs
        feed, info = jobs[0].feed, jobs[0].info
        if len(jobs) > 1:
            feed = {name: np.concatenate([job.feed[name] for job in jobs]) for name in feed}
            info = model.feed_info(feed)
            if not info.samples:
                self._separate(batch)
                return
        # New code may displace that of a quick run, and the loop must never wait for a compiler.
        if info.seconds >= _MAX_INLINE_SECONDS or model in self.compiling:
            Handler(self._run_on_worker(_RunningBatch(batch), feed, info))
            return
        model.busy_seconds += info.seconds
        try:
            outputs = model.session.run(None, feed)
        except Exception as error:
            self._fail(batch, error)
        else:
            self._deliver(batch, outputs)

    async def _run_on_worker(self, run: _RunningBatch, feed: Feed, info: FeedInfo) -> None:
        batch = run.batch
        self._take_worker(run)
        timer = self._loop.call_later(self._config.max_run_seconds, self._expire, run)
        try:
            outputs, seconds = await self.threads.run(self._compute, run, feed)
        except _Postponed:
            self._postpone(batch)
        except Exception as error:
            self._fail(batch, error)
        else:
            batch.model.record_speed(info, seconds)
            if batch.jobs:
                self._deliver(batch, outputs)
        finally:
            timer.cancel()
            self._free_worker(run)

    def _take_worker(self, run: _RunningBatch) -> None:
        run.since = time.perf_counter()
        self.running.add(run)
        self._runs[run.batch.model] += 1

    def _free_worker(self, run: _RunningBatch) -> None:
        model = run.batch.model
        model.busy_seconds += time.perf_counter() - run.since
        self.running.remove(run)
        self._runs[model] -= 1
        if not self._runs[model]:
            del self._runs[model]
        self._dispatch_soon()

    def _compute(self, run: _RunningBatch, feed: Feed) -> tuple[list[Any], float]:
        """On the run's thread. The time is the processor's, which leaves out waits for the GIL."""
        started = time.thread_time()
        with progress.around_compiling(partial(self._without_worker, run)):
            outputs = run.batch.model.session.run(None, feed, run.options)
        return outputs, time.thread_time() - started

    @contextmanager
    def _without_worker(self, run: _RunningBatch) -> Iterator[None]:
        """On the run's thread: free its worker during a compilation, and then wait for one."""

        def wait_for(transition: Callable[[_RunningBatch, Future[None]], None]) -> None:
            permission: Future[None] = Future()
            self._loop.call_soon_threadsafe(transition, run, permission)
            permission.result()

        wait_for(self._begin_compiling)
        try:
            yield
        finally:
            wait_for(self._end_compiling)

    def _may_compile(self, model: ServedModel) -> bool:
        return model not in self.compiling and len(self.compiling) < self._config.workers

    def _begin_compiling(self, run: _RunningBatch, permission: Future[None]) -> None:
        if not self._may_compile(run.batch.model):
            permission.set_exception(_Postponed())
            return
        self.compiling[run.batch.model] = run
        self._free_worker(run)
        permission.set_result(None)

    def _end_compiling(self, run: _RunningBatch, permission: Future[None]) -> None:
        model = run.batch.model

        def resume() -> None:
            del self.compiling[model]
            model.forget_old_speeds()
            self._take_worker(run)
            self.queue.release()
            permission.set_result(None)

        self.queue.put_first([Batch(model, [], resume=resume)])
        self._dispatch_soon()

    def _postpone(self, batch: Batch) -> None:
        if jobs := _wanted(batch):
            self.queue.hold(Batch(batch.model, jobs))
            if self._may_compile(batch.model):  # The compilation has ended meanwhile.
                self.queue.release()

    def _expire(self, run: _RunningBatch) -> None:
        """Answer now. The worker stays busy until the run notices that it should stop."""
        run.options.terminate = True
        seconds = self._config.max_run_seconds
        error = TimedOut(f"The run took more than {seconds:g} seconds and was stopped")
        self._fail(run.batch, error)
        run.batch.jobs = []

    def _deliver(self, batch: Batch, outputs: list[Any]) -> None:
        jobs, now = batch.jobs, time.perf_counter()
        self._metrics.count_run(batch.model, [now - job.submitted for job in jobs])
        end, is_shared = 0, len(jobs) > 1
        for job in jobs:
            start, end = end, end + job.info.samples
            if not job.is_withdrawn:
                job.resolve([output[start:end] for output in outputs] if is_shared else outputs)

    def _fail(self, batch: Batch, error: Exception) -> None:
        if len(batch.jobs) > 1:
            self._separate(batch)
        elif _wanted(batch):
            self._metrics.count_failure(batch.model)
            batch.jobs[0].reject(for_client(error))

    def _separate(self, batch: Batch) -> None:
        """Run each job alone, so that a failure stays with the request that caused it."""
        self.queue.put_first([Batch(batch.model, [job]) for job in _wanted(batch)])
        self._dispatch_soon()


def _wanted(batch: Batch) -> list[Job]:
    return [job for job in batch.jobs if not job.is_withdrawn]
