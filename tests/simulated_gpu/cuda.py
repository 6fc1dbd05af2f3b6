"""Stands in for `torch.cuda`: devices, memory counts, streams and graphs."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tests.simulated_gpu.dispatch import Mode
from tests.simulated_gpu.state import card, thread


class Graph:
    """No Python of the model runs at a replay, so whatever it read on the host stays as it was at the capture."""

    work = ()

    def replay(self):
        card.count("graph replay")
        with _disable_current_modes():
            for work in self.work:
                work()


@contextmanager
def capture(graph, pool=None, stream=None, capture_error_mode=None):
    thread.captured = []
    try:
        yield
    finally:
        graph.work, thread.captured = thread.captured, None


class Stream:
    """All work is done by the time that its call returns, so streams only count their waits."""

    def record_event(self):
        return SimpleNamespace(synchronize=lambda: card.count("wait for an event"))


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls, "cpu")

    def __init__(self, device="cpu"):
        self._claimed = torch.device(device)

    @property
    def device(self):
        return self._claimed


def set_device(device):
    """Choose this thread's GPU. Until a thread has, it cannot make GPU tensors, and its CPU work runs at full speed."""
    index = torch.device(device).index
    if index >= card.machine.gpus:
        raise RuntimeError("CUDA error: invalid device ordinal")
    thread.device = index
    if not thread.has_mode:
        thread.has_mode = True
        torch._C._set_only_lift_cpu_tensors(True)
        Mode().__enter__()
    # Leaving the inference mode in which a mode was entered switches that off, and putting it back switches it on.
    with _disable_current_modes():
        pass


def reset_peak_memory_stats():
    card.peak[thread.device] = card.used[thread.device]


def properties(device=None):
    index = thread.device if device is None else torch.device(device).index
    return SimpleNamespace(uuid=f"simulated-{index}", total_memory=card.machine.memory_bytes)


def install():
    import torch._dynamo  # It asks about CUDA as it is imported, and must not be told that there is any.

    vars(torch.cuda).update(
        _lazy_init=lambda: None,
        device_count=lambda: card.machine.gpus,
        current_device=lambda: thread.device,
        set_device=set_device,
        get_device_capability=lambda device=None: card.capability,
        get_device_name=lambda device=None: f"a simulated sm_{card.machine.sm}",
        get_device_properties=properties,
        synchronize=lambda device=None: card.sync("synchronize"),
        empty_cache=lambda: None,
        memory_reserved=lambda: card.used[thread.device],
        max_memory_reserved=lambda: card.peak[thread.device],
        reset_peak_memory_stats=reset_peak_memory_stats,
        mem_get_info=lambda: (card.machine.memory_bytes - card.used[thread.device], card.machine.memory_bytes),
        Stream=Stream,
        current_stream=lambda device=None: Stream(),
        stream=lambda stream: nullcontext(),
        graph_pool_handle=lambda: None,
        CUDAGraph=Graph,
        graph=capture,
    )
    torch.Generator = Generator
    torch._C._ensureCUDADeviceGuardSet()
