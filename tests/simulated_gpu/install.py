"""Puts this process on the simulated machine, and follows its rank from phase to phase."""

from contextlib import ExitStack
from functools import cache, wraps

import torch

from shardline.workers.execution.runner import Runner
from shardline.workers.startup import gpu
from shardline.workers.startup.progress import Progress
from tests.simulated_gpu import cuda, faults, nccl, triton_launches
from tests.simulated_gpu.machine import Machine
from tests.simulated_gpu.state import card, thread

planted = ExitStack()


@cache
def install():
    for part in (cuda, nccl, triton_launches):
        part.install()
    torch.version.cuda = torch.version.cuda or "13.0"
    gpu._require_triton = lambda: None  # Nothing is built here, so the real machine needs no compiler.
    Progress.enter = _noting_phases(Progress.enter)
    Runner.launch = _marking_steps(Runner.launch)


def _noting_phases(enter):
    @wraps(enter)
    def noted(progress, phase):
        card.phase = phase
        if phase == "preparing the device":
            _begin_start()
        enter(progress, phase)

    return noted


def _begin_start():
    """Forget the last engine of this process, and read the machine again, since a test may have changed it."""
    card.machine = Machine.load()
    card.counts.clear()
    triton_launches.variants.clear()
    planted.close()
    if card.machine.fault:
        planted.enter_context(getattr(faults, card.machine.fault)())


def _marking_steps(launch):
    @wraps(launch)
    def marked(runner, plan):
        thread.is_in_step = card.phase == "ready"
        try:
            return launch(runner, plan)
        finally:
            thread.is_in_step = False

    return marked
