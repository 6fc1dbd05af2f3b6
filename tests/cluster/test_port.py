"""How rank 0 paces its messages to a gateway."""

import queue
import threading
from types import SimpleNamespace

from shardline.cluster.control.port import Peer


def test_quick_tokens_share_a_message_and_an_urgent_one_sends_it():
    sent = queue.SimpleQueue()
    peer = Peer(SimpleNamespace(send=sent.put, receive=threading.Event().wait), queue.SimpleQueue(), pause=600)
    peer.send([1], is_urgent=False)
    assert sent.get(timeout=30) == [1]
    for token in (2, 3, 4):
        peer.send([token], is_urgent=token == 4)
    assert sent.get(timeout=30) == [2, 3, 4]
