"""Requests under random faults. `make chaos` runs the long form, in float32 as well as the default format."""

import contextlib
import os
import random
import secrets
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load, save_file

from shardline import ShardlineError
from shardline.cluster.control.ray_cluster import PRIVATE
from tests.support.known import known_answers
from tests.support.serving import Serving, Traffic, give_way, titled, until

pytestmark = pytest.mark.cluster

REQUESTS = int(os.environ.get("CHAOS_REQUESTS", "60"))
FAULTS = int(os.environ.get("CHAOS_FAULTS", "3"))
DTYPES = os.environ.get("CHAOS_DTYPES", "auto").split()
MARGIN = 0.05
"""The default format rounds far more than float32, so only draws that are this far from a tie have known answers."""
LEFTOVERS = """
import ray, sys
ray.init(sys.argv[1], namespace="shardline", logging_level="ERROR")
groups = [group["name"] for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]
print(len(ray.util.list_named_actors()), *sorted(groups))
"""


class Faults:
    """Each public method is one fault."""

    def __init__(self, server, folder, dtype, chance):
        self._server, self._client, self._folder, self._dtype = server, server.client, folder, dtype
        self._chance = chance
        self._unread = []

    def kill_a_rank(self):
        self._signal_a_rank(signal.SIGKILL)

    def save_over_the_weights_and_load(self):
        """The file is another, and its numbers are the same, so the known answers hold across the roll."""
        weights = self._folder / "model.safetensors"
        save_file(load(weights.read_bytes()), weights, metadata={"saved": secrets.token_hex()})
        self._client.load(str(self._folder), name="m", tp=self._client.status()[0].tp, replicas=2, dtype=self._dtype)

    def kill_the_controller(self):
        until(lambda: titled(self._server.process.pid, "ray::Controller"))[0].kill()

    def freeze_a_rank(self):
        self._signal_a_rank(signal.SIGSTOP)

    def pause_the_host(self):
        self._server.pause(21)

    def reshard(self):
        self._client.scale(tp=self._chance.choice([1, 2, 3]))

    def overtake_a_change(self):
        def scale(tp):
            with contextlib.suppress(ShardlineError):  # One of the two may say that it was overtaken.
                return tp, self._client.scale(tp=tp).tp

        with ThreadPoolExecutor() as pool:
            outcomes = [each for each in pool.map(scale, self._chance.sample([1, 2, 3], 2)) if each]
        assert outcomes
        assert all(asked == got for asked, got in outcomes)

    def leave_a_stream_unread(self):
        self._unread.append(stream := self._client.stream("Hello", max_tokens=1000, ignore_eos=True, logprobs=20))
        next(stream)

    def _signal_a_rank(self, number):
        victim = self._chance.choice(until(lambda: self._server.ready("m")))
        os.kill(self._chance.choice(victim.ranks).pid, number)
        until(lambda: victim.id not in [replica.id for replica in self._server.ready("m")])


@pytest.mark.parametrize("dtype", DTYPES)
def test_no_request_is_lost_or_altered_and_nothing_is_left_over(dtype, tiny, tmp_path):
    folder, chance = shutil.copytree(tiny("llava"), tmp_path / "model"), random.Random(0)
    known = known_answers(folder, count=16, tokens=60, margin=MARGIN)
    kinds = [name for name in vars(Faults) if not name.startswith("_")]
    # Each kind comes once, in order, before any is repeated.
    sequence = (kinds + chance.choices(kinds + ["kill_a_rank"] * 3, k=FAULTS))[:FAULTS]
    config = {"models": [{"name": "m", "model": folder, "tp": 2, "replicas": 2, "dtype": dtype}]}
    ray_access = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    with Serving(tmp_path, config=config, env=ray_access) as server:
        faults = Faults(server, folder, dtype, chance)
        with Traffic(server.client, known, clients=8) as traffic:
            for fault in sequence:
                print(f"{traffic.answers} answers; next: {fault}")
                give_way(server.client)
                getattr(faults, fault)()
                traffic.flow(REQUESTS // FAULTS)
        print(f"{traffic.answers} answers, all as undisturbed")

        def settled():
            (model,) = server.client.status()
            is_idle = all(each.state == "ready" and not each.used_blocks for each in model.replicas)
            return is_idle and len(model.replicas) == 2 and not model.requests and model

        model = until(settled, 180)
        assert len(titled(server.process.pid, "ray::Rank")) == 2 * model.tp
        actors, *groups = leftovers(server, ray_access)
        assert (int(actors), groups) == (1 + 2 * model.tp, sorted(replica.id for replica in model.replicas))


def leftovers(server, ray_access):
    """Join the server's own Ray on loopback, and return its count of named actors and its placement groups."""
    arguments = (argument for process in server.descendants() for argument in process.cmdline())
    address = next(each for each in arguments if each.startswith("--gcs-address=")).partition("=")[2]
    environment = os.environ | ray_access | PRIVATE
    return subprocess.check_output([sys.executable, "-c", LEFTOVERS, address], env=environment, text=True).split()
