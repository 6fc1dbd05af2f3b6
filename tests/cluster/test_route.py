"""Routing and resumption, against stand-in replicas."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest
from grpc import StatusCode

from shardline.cluster.config import ModelSpec
from shardline.cluster.control.messages import Routing
from shardline.cluster.gateway import follower
from shardline.cluster.gateway.admin import Admin
from shardline.cluster.gateway.directory import Directory
from shardline.cluster.gateway.errors import Refusal
from shardline.cluster.gateway.route import Route
from shardline.models.contract.prompt import Piece, Prompt, Span
from shardline.workers.collectives.wire import pack
from shardline.workers.requests import Output, Request, Sampling
from tests.support.stand_in import StandIn

SPEC = ModelSpec(model="stand-in")
POISON = 666


async def connected(*replicas):
    route = Route(Routing(SPEC, {str(index): (await each.start()).endpoint for index, each in enumerate(replicas)}))
    while not all(link.is_up for link in route.links.values()):
        await asyncio.sleep(0.01)
    return route


async def answer(route, affinity, tokens=20, prompt=None):
    request = Request(0, prompt or Prompt([1]), Sampling(max_tokens=tokens))
    return [output.token async for outputs in route.stream(request, affinity) for output in outputs]


def test_work_is_spread_and_a_conversation_stays_home_unless_that_is_overloaded():
    async def scenario():
        route = await connected(*(replicas := [StandIn(), StandIn()]))
        await asyncio.gather(*(answer(route, key) for key in range(10)))
        assert [len(each.taken) for each in replicas] == [5, 5]
        await asyncio.gather(*(answer(route, 1) for _ in range(4)))
        assert sorted(len(each.taken) for each in replicas) == [5, 9]
        await asyncio.gather(*(answer(route, 1) for _ in range(40)))
        assert min(len(each.taken) for each in replicas) >= 18
        assert [link.work for link in route.links.values()] == [0, 0]

    asyncio.run(scenario())


def test_a_request_that_kills_two_replicas_is_failed_and_its_neighbours_are_not():
    async def scenario():
        route = await connected(replica := StandIn(step_seconds=0.02, poison=POISON))
        poisonous = answer(route, "poison", prompt=Prompt([POISON]))
        *innocent, refusal = await asyncio.gather(
            *(answer(route, key) for key in range(5)), poisonous, return_exceptions=True
        )
        assert innocent == [list(range(20))] * 5
        assert (refusal.code, replica.crashes) == (StatusCode.ABORTED, 2)

    asyncio.run(scenario())


class CrashesInDecode(StandIn):
    """Gives a poisonous request some tokens each time that it is taken, and then crashes."""

    def __init__(self, tokens):
        super().__init__(step_seconds=0.005)
        self._tokens = tokens

    async def _step(self, running, writer):
        limits = {}
        while True:
            await asyncio.sleep(self.step_seconds)
            outputs = []
            for request in list(running.values()):
                limit = limits.setdefault(request.id, len(request.answer) + self._tokens)
                if POISON in request.prompt.token_ids and len(request.answer) == limit:
                    self.crashes += 1
                    return writer.close()
                request.answer.append(len(request.answer))
                finish = "length" if len(request.answer) == request.sampling.max_tokens else None
                outputs.append(Output(request.id, request.answer[-1], None, finish, 0))
                if finish:
                    del running[request.id]
            writer.write(pack(outputs))


@pytest.mark.parametrize(("tokens", "crashes"), [(1, 2), (8, 3)])
def test_a_request_that_crashes_in_decode_is_stopped_and_its_neighbours_are_not(tokens, crashes):
    async def scenario():
        route = await connected(replica := CrashesInDecode(tokens))
        poisonous = answer(route, "poison", tokens=1000, prompt=Prompt([POISON]))
        *innocent, refusal = await asyncio.gather(
            *(answer(route, key, tokens=60) for key in range(5)), poisonous, return_exceptions=True
        )
        assert innocent == [list(range(60))] * 5
        assert (refusal.code, replica.crashes) == (StatusCode.ABORTED, crashes)

    asyncio.run(scenario())


def test_with_no_replica_and_no_word_from_the_controller_nothing_would_answer(tiny, monkeypatch):
    monkeypatch.setattr(follower, "SILENT_SECONDS", 0.2)
    monkeypatch.setattr(follower, "REPORT_SECONDS", 0.01)

    async def scenario():
        is_awake, directory = asyncio.Event(), Directory()
        never, when_awake = (
            SimpleNamespace(remote=lambda *_, each=each: each.wait()) for each in (asyncio.Event(), is_awake)
        )
        controller = SimpleNamespace(watch=never, journal=never, report=when_awake, status=when_awake)
        spec = ModelSpec(model=str(tiny("llava")), name="m")
        directory.update({"m": Routing(spec, {"only": (await StandIn().start()).endpoint})})
        served = directory.models["m"]
        following = asyncio.create_task(follower.Follower(controller, directory).follow())
        await directory.until(lambda: not directory.hears_controller and served.would_answer)
        assert await answer(served.route, 0, tokens=2) == [0, 1]

        directory.update({"m": Routing(spec)})
        assert not served.would_answer
        for call in (answer(served.route, 0), Admin(controller, directory).status()):
            with pytest.raises(Refusal, match="controller does not answer"):
                await call
        is_awake.set()
        await directory.until(lambda: served.would_answer)
        following.cancel()

    asyncio.run(asyncio.wait_for(scenario(), 60))


def test_pieces_are_sent_again_when_the_replica_lacks_them():
    async def scenario():
        route = await connected(replica := StandIn())
        prompt = Prompt([1], [Span(b"key", np.arange(1), 1)], {b"key": Piece("image", {}, 1, 1)})
        assert [await answer(route, 0, 2, prompt) for _ in range(2)] == [[0, 1]] * 2
        assert [list(request.prompt.pieces) for request in replica.taken] == [[b"key"]] * 2

    asyncio.run(scenario())


def test_a_held_request_learns_that_the_model_cannot_start():
    async def scenario():
        route = await connected()
        held = asyncio.gather(answer(route, 0), return_exceptions=True)
        await asyncio.sleep(0.01)
        assert not held.done()
        route.update(Routing(SPEC, start_error="Rank 0: out of memory"))
        (refusal,) = await held
        assert (refusal.code, str(refusal)) == (StatusCode.UNAVAILABLE, "The model cannot start. Rank 0: out of memory")

    asyncio.run(scenario())
