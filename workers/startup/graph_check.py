"""Captures the decode steps' CUDA graphs, and keeps them only if each replays as the step runs without it."""

from contextlib import suppress

from torch import Tensor

from shardline.models.contract.blocks import BLOCK_SIZE
from shardline.workers.execution.graphs import CudaRecorder, DecodeGraphs, Forward
from shardline.workers.execution.runner import Runner
from shardline.workers.settings import Limits
from shardline.workers.startup.fallbacks import Fallbacks, GivenUp, require_agreement
from shardline.workers.startup.progress import Progress
from shardline.workers.startup.rehearsal import PREFIX_BLOCKS, fill_prefix, made_up_plan

FAST_PATH = "CUDA graphs"
READ_ON_THE_HOST = {"experts", "paged_attention"}
"""The plain forms of these kernels read values on the host, which a graph cannot do."""


def capture_graphs(runner: Runner, cache: Tensor, limits: Limits, fallbacks: Fallbacks, progress: Progress) -> None:
    """Give the runner its graphs, unless one fails on some rank. Every rank calls this at once."""
    recorder = CudaRecorder()

    def record(forward: Forward) -> Forward:
        progress.tick()
        recorder.warm_up(forward)
        # The ranks agree after each capture, since the next warm-up would wait for a rank that had given up.
        with fallbacks.trying(FAST_PATH):
            return recorder.capture(forward)

    with suppress(GivenUp):
        graphs = runner.record_graphs(record)
        fill_prefix(cache)
        for size, crosses in graphs.kinds:
            progress.tick()
            with fallbacks.trying(FAST_PATH):
                _compare(runner, graphs, limits, size, crosses)
        runner.graphs = graphs
    # A faulty graph may have written NaNs, which would spoil later answers.
    cache.zero_()


def _compare(runner: Runner, graphs: DecodeGraphs, limits: Limits, size: int, crosses: bool) -> None:
    """Run one step both ways. It fills the graph if the cache allows, since padding would change the rounding."""
    rows = min(size, limits.blocks - 1)
    prefix_blocks = min(PREFIX_BLOCKS, limits.blocks - 1 - rows, (limits.context - 2) // BLOCK_SIZE)
    plan = made_up_plan([1] * rows, max(0, prefix_blocks), crosses, is_costly=False)
    # The replay goes first, so that it cannot pass on keys that the other run wrote.
    runner.graphs = graphs
    try:
        replayed = runner.run_layers(plan)[1].clone()
    finally:
        # This runs even if the replay raised, because the stage before sends its hidden states for both.
        runner.graphs = None
        eager = runner.run_layers(plan)[1]
    require_agreement(replayed, eager)
