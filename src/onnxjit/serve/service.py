"""What every protocol and transport shares."""

from __future__ import annotations

import hmac
import os
from collections.abc import Callable
from typing import Any, TypeVar

from onnxjit.runtime.thread_pool import available_cores
from onnxjit.serve.config import Config
from onnxjit.serve.errors import QueueFull, TooLarge, Unauthorized
from onnxjit.serve.json.encoding import output_bytes
from onnxjit.serve.json.parse import Parse, parse, parse_tensors
from onnxjit.serve.json.parser_processes import parse_in_helper
from onnxjit.serve.models.model import ServedModel
from onnxjit.serve.models.queues import Feed
from onnxjit.serve.models.scheduler import Scheduler
from onnxjit.serve.models.store import Store
from onnxjit.serve.observability.logs import Logs
from onnxjit.serve.observability.metrics import Metrics
from onnxjit.serve.transport.promises import Threads

T = TypeVar("T")

# Larger requests and outputs are converted on a thread, so that the event loop stays responsive.
SMALL_BYTES = 32 << 10


class Service:
    def __init__(self, config: Config, logs: Logs) -> None:
        self.config, self.logs = config, logs
        self.sites = config.sites()
        self.store = store = Store(config)
        self.metrics = Metrics(lambda: list(store.models.values()))
        self.scheduler = scheduler = Scheduler(config, self.metrics, lambda: store.models.values())
        self.converter = Threads("convert", min(config.workers, available_cores()), may_drop=True)
        self._has_other_clients = (
            False  # Another request has come with or after the last large one.
        )
        self._key = os.fsencode(config.api_key)
        self.metrics.add_gauge("models", "Loaded models.", lambda: len(store.models))
        self.metrics.add_gauge("waiting", "Requests in the queue.", lambda: scheduler.queue.size)
        self.metrics.add_gauge("running", "Runs on workers.", lambda: len(scheduler.running))
        self.metrics.add_gauge("compiling", "Runs that compile.", lambda: len(scheduler.compiling))

    @property
    def is_busy(self) -> bool:
        """Whether some thread is at work."""
        return any(
            each.pending for each in (self.scheduler.threads, self.converter, self.store.loader)
        )

    def check_key(self, presented: bytes) -> None:
        if self._key and not hmac.compare_digest(presented, self._key):
            raise Unauthorized(f"The API key is {'wrong' if presented else 'missing'}")

    def check_key_headers(self, authorization: bytes, api_key: bytes) -> None:
        scheme, _, token = authorization.partition(b" ")
        self.check_key((api_key or (token if scheme.lower() == b"bearer" else b"")).strip())

    async def parse(self, body: bytes) -> Any:
        """Parse a request that holds no tensors."""
        return parse(body) if len(body) <= SMALL_BYTES else await self.converter.run(parse, body)

    async def infer(
        self,
        size: int,
        read: Callable[[Parse], tuple[ServedModel, Feed]],
        write: Callable[[ServedModel, list[Any]], T],
    ) -> T:
        """Decode a request of `size` bytes with `read`, run it, and encode it with `write`."""
        if size <= SMALL_BYTES:
            self._has_other_clients = True
            model, feed = read(parse_tensors)
        elif self.converter.pending < self.config.max_queue + self.config.workers:
            # A client that has the server to itself holds up nobody, and needs no helper process.
            is_alone = not (self._has_other_clients or self.converter.pending)
            self._has_other_clients = self.converter.pending > 0
            parser = parse_tensors if is_alone else parse_in_helper
            model, feed = await self.converter.run(read, parser)
        else:
            raise QueueFull(self.config.max_queue)
        outputs = await self.scheduler.submit(model, feed)
        size = sum(map(output_bytes, outputs))
        if size > self.config.max_output_bytes:
            limit = self.config.max_output_bytes
            raise TooLarge(f"The outputs have {size} bytes, and the limit is {limit}")
        if size <= SMALL_BYTES:
            return write(model, outputs)
        return await self.converter.run(write, model, outputs)
