"""Rank 0's side of its links: how it paces its messages, accepts gateways, and shares a real engine."""

import errno
import queue
import threading
from types import SimpleNamespace

import pytest

from shardline.cluster.control.messages import Cancel
from shardline.cluster.control.port import Peer, Port
from shardline.models.contract.prompt import Prompt
from shardline.workers.collectives.wire import Channel, Listener
from shardline.workers.requests import Output, Request, Sampling
from shardline.workers.scheduling.seats import Seats
from tests.families import SUBJECTS
from tests.support.adapters import adapt, declared
from tests.support.parity import reschedule, start
from tests.support.serving import until


def test_quick_tokens_share_a_message_and_an_urgent_one_sends_it():
    sent = queue.SimpleQueue()
    peer = Peer(SimpleNamespace(send=sent.put, receive=threading.Event().wait), queue.SimpleQueue(), pause=600)
    peer.send([1], is_urgent=False)
    assert sent.get(timeout=30) == [1]
    for token in (2, 3, 4):
        peer.send([token], is_urgent=token == 4)
    assert sent.get(timeout=30) == [2, 3, 4]


@pytest.fixture(scope="module")
def engine(tiny):
    with start(tiny("llava")) as engine:
        yield engine


class Gateway:
    """Sends requests to a port, and runs its steps one at a time."""

    def __init__(self, engine, **limits):
        reschedule(engine, **limits)
        self.port = Port(engine, "127.0.0.1")
        self._channel, self._steps = Channel.connect(self.port.address), self.port.steps()
        self._channel.socket.settimeout(60)

    def send(self, messages):
        self._channel.send(messages)
        until(lambda: not self.port._inbox.empty())

    def run(self, steps):
        for _ in range(steps):
            next(self._steps)

    def tokens(self, request_id, count):
        """The first tokens of a request, which must have been produced already."""
        tokens = []
        while len(tokens) < count:
            outputs = [reply for reply in self._channel.receive() if isinstance(reply, Output)]
            tokens += [output.token for output in outputs if output.request_id == request_id]
        return tokens[:count]


def request(number, tenant=b"", adapter=None):
    return Request(number, Prompt([number + 5] * 9, adapter=adapter), Sampling(max_tokens=500), tenant=tenant)


@pytest.mark.parametrize("limits", [{"batch": 16}, {"blocks": 17}], ids=["batch", "cache"])
def test_beside_256_streams_another_key_is_answered_at_the_next_step(engine, limits):
    reschedule(engine)
    alone = Request(0, request(300).prompt, Sampling(max_tokens=5))
    expected = [output.token for output in engine.generate([alone])[0]]
    gateway = Gateway(engine, **limits)
    gateway.send([request(number, b"flood") for number in range(256)])
    gateway.run(4)
    gateway.send([request(300, b"guest")])
    gateway.run(1 + 5)  # The first is the step that was about to run.
    assert gateway.tokens(300, 5) == expected
    load = gateway.port.load
    assert (load.running + load.waiting, load.steps) == (257, 9)
    assert load.preemptions >= 1
    assert load.step_seconds > 0


def test_a_keys_requests_that_wait_for_an_adapters_seat_do_not_hold_up_another_keys(engine, tiny, tmp_path):
    for seed in range(2):
        adapt(SUBJECTS["llava"].reference(tiny("llava")).model, tmp_path / str(seed), seed)
    seated, unseated = declared(tmp_path / "0"), declared(tmp_path / "1")
    gateway = Gateway(engine)
    gateway.port._seats = Seats(str(tiny("llava")), count=1)
    gateway.send([request(0, b"flood", seated), request(1, b"flood", unseated), request(2, b"guest", seated)])
    gateway.run(2)
    assert gateway.tokens(2, 1)
    assert gateway.port.load[:2] == (2, 1)
    gateway.send([Cancel(0), Cancel(2)])
    gateway.run(2)
    assert gateway.tokens(1, 1)


def test_a_port_goes_on_accepting_after_an_error(engine, monkeypatch, caplog):
    accept, errors = Listener.accept, [OSError(errno.EMFILE, "Too many open files")]

    def failing_once(listener):
        if errors:
            raise errors.pop()
        return accept(listener)

    monkeypatch.setattr(Listener, "accept", failing_once)
    gateway = Gateway(engine)
    gateway.send([request(0)])
    gateway.run(2)
    assert gateway.tokens(0, 1)
    assert "Too many open files" in caplog.text
