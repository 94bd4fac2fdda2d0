"""The scheduler in this process, with runs that end when the test lets them."""

import asyncio
import queue
import threading

import numpy as np
import pytest

from onnxjit.serve.config import Config
from onnxjit.serve.models.model import ServedModel
from onnxjit.serve.models.scheduler import Scheduler
from onnxjit.serve.observability.metrics import Metrics
from onnxjit.serve.sessions_api.options import ModelOptions
from onnxjit.serve.transport.promises import Threads, as_future
from tests.serve.harness import PATIENCE
from tests.serve.models import scaling


@pytest.fixture(scope="module")
def models():
    return [
        ServedModel(f"times{n}", "1", scaling(n).SerializeToString(), ModelOptions(None))
        for n in (2, 3)
    ]


class Bench:
    def __init__(self, models, monkeypatch, **flags):
        self.scheduler = Scheduler(Config(**flags), Metrics(list), lambda: models)
        self._arrived = queue.SimpleQueue()
        for model in models:
            monkeypatch.setattr(model.session, "run", self._gated(model, model.session.run))
            monkeypatch.setattr(model, "record_speed", lambda *_: None)  # Keeps off the loop.
            model.busy_seconds = 0.0

    def _gated(self, model, run):
        def gated(names, feed, options):
            self._arrived.put((model, options, go := threading.Event()))
            go.wait(PATIENCE)
            return run(names, feed, options)

        return gated

    def ask(self, model, *values):
        async def infer():
            [y] = await self.scheduler.submit(model, {"x": np.float32(values).reshape(-1, 1)})
            return y.ravel().tolist()

        return as_future(infer())

    async def next_run(self):
        """Its model, its options, and the event that lets it go on."""
        return await asyncio.to_thread(self._arrived.get, timeout=PATIENCE)


async def leave(*requests):
    for request in requests:
        request.cancel()
    await asyncio.sleep(0)


def test_a_shared_run_stops_only_when_all_have_left(models, monkeypatch):
    async def scene():
        bench = Bench(models, monkeypatch)
        first, second, third = (bench.ask(models[0], *[n] * n) for n in (1, 2, 3))
        _, options, go = await bench.next_run()
        await leave(first, third)
        assert not options.terminate
        go.set()
        assert await second == [4, 4]

        requests = [bench.ask(models[0], n) for n in range(3)]
        _, options, go = await bench.next_run()
        await leave(*requests)
        assert options.terminate
        go.set()
        while bench.scheduler.running:
            await asyncio.sleep(0.01)
        assert bench.scheduler.queue.size == 0

    asyncio.run(scene())


def test_one_worker_is_shared_by_time(models, monkeypatch):
    slow, quick = models

    async def scene():
        bench, order = Bench(models, monkeypatch, workers=1, max_batch=1), []
        requests = [bench.ask(model, 1) for model in (slow, slow, quick, quick, quick)]
        for _ in requests:
            model, _, go = await bench.next_run()
            order.append(model)
            model.busy_seconds += 1000 * (model is slow)
            go.set()
        assert await asyncio.gather(*requests) == [[2], [2], [3], [3], [3]]
        assert order == [slow, quick, quick, quick, slow]

    asyncio.run(scene())


@pytest.mark.parametrize("may_drop, expected", [(True, []), (False, ["done"])])
def test_abandoned_work_that_waits_for_a_thread(may_drop, expected):
    async def scene():
        threads, go, done = Threads("test", 1, may_drop=may_drop), threading.Event(), []

        async def work(*call):
            await threads.run(*call)

        await leave(as_future(work(go.wait)), as_future(work(done.append, "done")))
        go.set()
        while threads.pending:
            await asyncio.sleep(0.01)
        assert done == expected

    asyncio.run(scene())
