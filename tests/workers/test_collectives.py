"""Shared-memory collectives, and the channels between ranks."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from shardline.workers.collectives import shared_memory
from shardline.workers.collectives.wire import SECRET_BYTES, Channel, Listener, pack

needs_shared_memory = pytest.mark.skipif(not shared_memory.AVAILABLE, reason="needs Linux on x86")


def groups(size, timeout=60):
    segment = shared_memory.create_segment(size)
    joined = [shared_memory.SharedMemoryGroup(rank, size, f"/proc/self/fd/{segment}", timeout) for rank in range(size)]
    os.close(segment)
    return joined


@needs_shared_memory
@pytest.mark.parametrize("rows", [1, 7, 700_000])
def test_every_rank_gets_the_sum_and_the_whole(rows):
    sizes = [4, 0, 1]
    terms, parts = torch.randn(3, rows, 4), torch.randn(rows, 5).split(sizes, 1)

    def run(group):
        return [(group.all_reduce(terms[group.rank]), group.all_gather(parts[group.rank], sizes)) for _ in range(3)]

    with ThreadPoolExecutor(3) as pool:
        for total, whole in (result for results in pool.map(run, groups(3)) for result in results):
            assert torch.equal(total, terms[0] + terms[1] + terms[2])
            assert torch.equal(whole, torch.cat(parts, 1))


@needs_shared_memory
def test_a_wait_is_bounded():
    with pytest.raises(TimeoutError, match="did not reach a collective"):
        groups(2, timeout=0.05)[0].all_reduce(torch.zeros(1))


def test_a_peer_without_the_secret_is_not_heard():
    listener = Listener("127.0.0.1")
    with socket.create_connection(listener.address[:2]) as stranger:
        stranger.sendall(bytes(SECRET_BYTES) + pack("stranger"))
        Channel.connect(listener.address).send("friend")
        assert listener.accept().receive() == "friend"
