"""Requests under random faults. `make chaos` runs the long form."""

import os
import random
import signal

import pytest
import ray

from shardline import Cluster
from tests.support.serving import Traffic, give_way, titled, until

pytestmark = pytest.mark.cluster

REQUESTS = int(os.environ.get("CHAOS_REQUESTS", "60"))
FAULTS = int(os.environ.get("CHAOS_FAULTS", "3"))


def test_no_request_is_lost_or_altered_and_nothing_is_left_over(tiny, known):
    chance = random.Random(0)
    with Cluster(tiny("llava"), tp=2, replicas=2, dtype="float32") as cluster:
        client = cluster.client

        def ready():
            return [replica for replica in client.status()[0].replicas if replica.state == "ready"]

        with Traffic(client, known, clients=8) as traffic:
            for _ in range(FAULTS):
                fault = chance.choice(["kill", "kill", "kill", "freeze", "controller", "reshard"])
                print(f"{traffic.answers} answers; next: {fault}")
                give_way(client)
                if fault == "controller":
                    until(lambda: titled(os.getpid(), "ray::Controller"))[0].kill()
                elif fault == "reshard":
                    client.scale(tp=chance.choice([1, 2, 3]))
                else:
                    victim = chance.choice(until(ready))
                    os.kill(chance.choice(victim.ranks).pid, signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
                    until(lambda gone=victim.id: gone not in [replica.id for replica in ready()])
                traffic.flow(REQUESTS // FAULTS)
        print(f"{traffic.answers} answers, all as undisturbed")

        def settled():
            (model,) = client.status()
            is_idle = all(each.state == "ready" and not each.used_blocks for each in model.replicas)
            return is_idle and len(model.replicas) == 2 and not model.requests and model

        model = until(settled)
        groups = [group["name"] for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]
        assert sorted(groups) == sorted(replica.id for replica in model.replicas)
        assert len(ray.util.list_named_actors()) == 1 + 2 * model.tp
        assert len(titled(os.getpid(), "ray::Rank")) == 2 * model.tp
