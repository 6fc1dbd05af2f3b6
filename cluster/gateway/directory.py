"""The models that this gateway serves, kept in step with the controller. It goes on serving while that is away."""

import asyncio
import contextlib
import logging
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from grpc import StatusCode

from shardline.cluster.config import ModelSpec
from shardline.cluster.control.messages import Routing
from shardline.cluster.gateway.card import Card, read_card
from shardline.cluster.gateway.errors import Refusal, quoted
from shardline.cluster.gateway.route import Route

log = logging.getLogger(__name__)

REPORT_SECONDS = 1.0


class Served:
    """One model."""

    def __init__(self, routing: Routing, card: "asyncio.Task[Card]") -> None:
        self.name = routing.spec.name
        self.route = Route(routing)
        self.card = card
        self.requests = 0

    @property
    def spec(self) -> ModelSpec:
        return self.route.routing.spec

    @property
    def would_answer(self) -> bool:
        return self.route.would_answer and self.card.done() and not self.card.exception()

    @property
    def failure(self) -> str:
        return self.route.routing.start_error or str((self.card.done() and self.card.exception()) or "")


class Directory:
    def __init__(self, on_change: Callable[[], None] = lambda: None) -> None:
        self.models: dict[str, Served] = {}
        self.has_table = False
        self._leaving: list[Served] = []
        self._cards: dict[str, asyncio.Task[Card]] = {}
        self._on_change = on_change
        self._changed = asyncio.Event()
        self._woken = asyncio.Event()

    def find(self, name: str) -> Served:
        """The model of this name, or the one with an adapter of this name."""
        owner = self.models.get(name) or next((each for each in self.models.values() if name in each.spec.lora), None)
        if served := owner or (not name and len(self.models) == 1 and next(iter(self.models.values()))):
            return served
        names = ", ".join(sorted(name for each in self.models.values() for name in each.spec.names))
        if not names:
            raise Refusal(StatusCode.UNAVAILABLE, "No model is served yet.")
        if not name:
            raise Refusal(StatusCode.INVALID_ARGUMENT, f"model must be one of those served: {names}.")
        raise Refusal(StatusCode.NOT_FOUND, f"The model {quoted(name)} is not served; these are: {names}.")

    @contextlib.contextmanager
    def track(self, served: Served) -> Iterator[None]:
        """Count a request for the length of the block, and wake its model if that has no replica."""
        served.requests += 1
        if not served.route.links:
            self._woken.set()
        try:
            yield
        finally:
            served.requests -= 1

    def card(self, model: str, folder: Path | None = None, afresh: bool = False) -> "asyncio.Task[Card]":
        """Given the model's folder, it need not ask the Hub for it."""
        card = self._cards.get(model)
        # The files of a model that failed to load may have been mended since.
        is_served = any(each.spec.model == model for each in self.models.values())
        if not card or (card.done() and (card.exception() or (afresh and not is_served))):
            card = self._cards[model] = asyncio.create_task(asyncio.to_thread(read_card, str(folder or model)))
            card.add_done_callback(lambda _: self._notify())
        return card

    def update(self, table: dict[str, Routing]) -> None:
        for name, served in list(self.models.items()):
            if name not in table or table[name].spec.model != served.spec.model:
                served.route.withdraw()
                self._leaving.append(self.models.pop(name))
                self._cards.pop(served.spec.model, None)
        for name, routing in table.items():
            if name in self.models:
                self.models[name].route.update(routing)
            else:
                self.models[name] = Served(routing, self.card(routing.spec.model))
        self.has_table = True
        self._notify()

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()

    async def follow(self, controller: Any) -> None:
        try:
            await asyncio.gather(self._watch(controller), self._report(controller))
        finally:
            for served in [*self.models.values(), *self._leaving]:
                served.route.close()

    async def _watch(self, controller: Any) -> None:
        version = ""
        while True:
            try:
                version, table = await controller.watch.remote(version)
            except Exception as error:
                log.warning("The controller is unreachable (%s); serving from the last table.", type(error).__name__)
                await asyncio.sleep(5 * REPORT_SECONDS)
            else:
                if table is not None:
                    self.update(table)

    async def _report(self, controller: Any) -> None:
        identity = uuid.uuid4().hex
        while True:
            for served in [served for served in self._leaving if not served.requests]:
                served.route.close()
                self._leaving.remove(served)
            for served in self.models.values():
                if served.card.done() and served.card.exception():
                    served.card = self.card(served.spec.model)
            requests = {served.name: served.requests for served in [*self.models.values(), *self._leaving]}
            self._woken.clear()
            with contextlib.suppress(Exception):  # The watch logs it.
                await controller.report.remote(identity, requests)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._woken.wait(), REPORT_SECONDS)

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
        self._on_change()
