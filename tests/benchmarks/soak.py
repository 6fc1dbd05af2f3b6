"""10,000 requests with distinct images, a fifth cancelled and a tenth malformed: memory levels off, counters return."""

import asyncio
import random
import tempfile
from collections import Counter
from pathlib import Path

import psutil

from shardline import AsyncClient, ShardlineError
from tests.families import SUBJECTS
from tests.support.conversations import picture
from tests.support.media_files import image_file
from tests.support.serving import Serving, until

BATCHES, REQUESTS, CLIENTS = 10, 1000, 32


async def request(client, number):
    chance, image = random.Random(number), image_file(picture(number))
    if (fate := chance.random()) < 0.1:
        image = image[: chance.randrange(60)]
    patience = chance.uniform(0, 0.3) if fate > 0.8 else 120
    try:
        answer = client.generate("What is this?", images=image, max_tokens=2000 if fate > 0.8 else 16, ignore_eos=True)
        return (await asyncio.wait_for(answer, patience)).finish_reason
    except TimeoutError:
        return "cancelled" if fate > 0.8 else "hung"
    except ShardlineError as error:
        return error.code.name


async def soak(server):
    outcomes = Counter()

    async def work(client, numbers):
        for number in numbers:
            outcomes.update([await request(client, number)])

    async with AsyncClient(server.address) as client:
        for batch in range(BATCHES):
            numbers = iter(range(batch * REQUESTS, (batch + 1) * REQUESTS))
            await asyncio.gather(*(work(client, numbers) for _ in range(CLIENTS)))
            processes = {"gateway": [psutil.Process(server.process.pid)], "the rest": server.descendants()}
            sizes = {
                name: sum(each.memory_full_info().uss for each in group) >> 20 for name, group in processes.items()
            }
            print(outcomes.total(), dict(outcomes), "MiB:", sizes, flush=True)
    assert outcomes.keys() == {"length", "cancelled", "INVALID_ARGUMENT"}


def is_idle(server):
    (model,) = server.client.status()
    (replica,) = model.replicas
    return not (model.requests or model.restarts or replica.running or replica.waiting or replica.used_blocks)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        # Small caches, so that they fill early and any later growth is a leak.
        model = {
            "model": SUBJECTS["llava"].write(Path(scratch, "llava")),
            "cache_tokens": 16384,
            "media_cache_bytes": 2**22,
        }
        with Serving(scratch, config={"models": [model], "limits": {"media_cache_bytes": 2**22}}) as server:
            asyncio.run(soak(server))
            until(lambda: is_idle(server), 10)
            print("Every counter is back at zero.")
