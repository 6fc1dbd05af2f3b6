"""The models that this gateway serves, as the controller last described them."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable, Iterator

from grpc import StatusCode

from shardline.cluster.config import ModelSpec
from shardline.cluster.control.messages import Routing, Serving
from shardline.cluster.gateway.card import Card, read_card
from shardline.cluster.gateway.errors import Refusal, quoted
from shardline.cluster.gateway.route import Route
from shardline.cluster.waiting import Signal


class Served:
    """One version of one model. A request keeps the one that admitted it, so no stream crosses versions."""

    def __init__(self, routing: Routing, card: "asyncio.Task[Card]", on_change: Callable[[], None]) -> None:
        self.name = routing.spec.name
        self.serving = routing.serving
        self.route = Route(routing, on_change)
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
        self.hears_controller = True
        self.woken = asyncio.Event()
        """Set when a request finds its model without a replica, so that the controller can be told at once."""
        self._leaving: list[Served] = []
        """Models and versions that take no new requests, until those that they hold have ended."""
        self._cards: dict[tuple[str, str], asyncio.Task[Card]] = {}
        self._on_change = on_change
        self._changed = Signal()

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
            self.woken.set()
        try:
            yield
        finally:
            served.requests -= 1

    def card(self, model: str, version: str = "") -> "asyncio.Task[Card]":
        """Return the task that reads a version's card. One that failed is tried again, as its files may be mended."""
        card = self._cards.get((model, version))
        if not card or (card.done() and card.exception()):
            card = self._cards[model, version] = asyncio.create_task(asyncio.to_thread(read_card, model, version))
            card.add_done_callback(lambda _: self._notify())
        return card

    def update(self, table: dict[str, Routing]) -> None:
        for name, served in list(self.models.items()):
            if name not in table or table[name].serving != served.serving:
                self._leaving.append(self.models.pop(name))
        for served in self._leaving:
            routing = table.get(served.name)
            if routing and routing.deployment == served.serving.deployment:
                served.route.update(routing)
            else:
                served.route.withdraw()
        for name, routing in table.items():
            # A version that is still starting has its card read meanwhile, so that it can take over at once.
            self.card(routing.spec.model, routing.spec.version)
            if name in self.models:
                self.models[name].route.update(routing)
            else:
                self.models[name] = Served(routing, self.card(routing.spec.model, routing.version), self._notify)
        wanted = {
            (each.spec.model, version) for each in table.values() for version in (each.version, each.spec.version)
        }
        self._cards = {key: card for key, card in self._cards.items() if key in wanted or not card.done()}
        self.has_table = True
        self._notify()

    def census(self) -> dict[Serving, int]:
        """Return the requests held for each version that may still get or have some, and let go of the others."""
        for served in [served for served in self._leaving if not served.requests]:
            served.route.close()
            self._leaving.remove(served)
        for served in self.models.values():
            if served.card.done() and served.card.exception():
                served.card = self.card(served.spec.model, served.serving.version)
        requests: Counter[Serving] = Counter()
        for served in self._all():
            requests[served.serving] += served.requests
        return dict(requests)

    def set_hears_controller(self, hears: bool) -> None:
        """Say whether the controller answers. While it does not, a model without a replica will get none."""
        self.hears_controller = hears
        for served in self._all():
            served.route.set_hears_controller(hears)
        self._notify()

    async def until(self, condition: Callable[[], bool]) -> None:
        await self._changed.until(condition)

    def close(self) -> None:
        for served in self._all():
            served.route.close()

    def _all(self) -> list[Served]:
        return [*self.models.values(), *self._leaving]

    def _notify(self) -> None:
        self._changed.send()
        self._on_change()
