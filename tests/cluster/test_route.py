"""Routing and resumption, against stand-in replicas."""

import asyncio

import numpy as np
from grpc import StatusCode

from shardline.cluster.config import ModelSpec
from shardline.cluster.control.messages import Routing
from shardline.cluster.gateway.route import Route
from shardline.models.contract.prompt import Piece, Prompt, Span
from shardline.workers.requests import Request, Sampling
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
