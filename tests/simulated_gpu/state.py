"""What one process knows of its simulated GPUs: the work that it has queued, and the memory that it holds."""

import threading
import weakref
from collections import Counter

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tests.simulated_gpu.machine import Machine

ALLOCATION_BYTES = 512


class Thread(threading.local):
    """As in CUDA, each thread has a current device."""

    device = 0
    has_mode = False
    captured = None
    """While a graph is being captured, its work."""
    is_in_step = False
    """Whether a replica that is ready is launching a step."""


class Card:
    def __init__(self):
        self.machine = Machine.load()
        self.phase = "importing"
        self.counts = Counter()
        """How often each kind of thing has happened."""
        self.used, self.peak = Counter(), Counter()
        self._storages = set()

    @property
    def capability(self):
        return divmod(self.machine.sm, 10)

    def count(self, what):
        self.counts[what] += 1

    def sync(self, what):
        """Note that the host waits for the device."""
        if thread.captured is not None:
            raise RuntimeError(f"operation not permitted when stream is capturing: {what}")
        if thread.is_in_step and not self.machine.allows_syncs:
            raise RuntimeError(f"a step waited for the device: {what}")
        self.count(what)

    def queue(self, work):
        """Run work on the values of tensors, or during a capture keep it for each replay."""
        if thread.captured is not None:
            thread.captured.append(work)
        else:
            with _disable_current_modes():
                work()

    def hold(self, storage, device):
        """Count a storage against a GPU's memory for as long as it lives."""
        key = storage._cdata
        if key in self._storages:
            return
        size = -(-storage.nbytes() // ALLOCATION_BYTES) * ALLOCATION_BYTES
        if self.used[device] + size > self.machine.memory_bytes:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        self._storages.add(key)
        self.used[device] += size
        self.peak[device] = max(self.peak[device], self.used[device])
        weakref.finalize(storage, self._release, key, device, size).atexit = False

    def _release(self, key, device, size):
        self._storages.remove(key)
        self.used[device] -= size


thread, card = Thread(), Card()
