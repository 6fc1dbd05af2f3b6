"""Decode steps as CUDA graphs: one for each of a few batch sizes, all reading one buffer that a step fills."""

import gc
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from shardline.models.contract.blocks import BLOCK_SIZE, blocks_for
from shardline.models.contract.model import Batch, Model
from shardline.models.kernels.layout import Paging
from shardline.workers.execution.rows import StepArrays
from shardline.workers.execution.sampler import Sampler
from shardline.workers.execution.staging import staging_buffer
from shardline.workers.settings import Limits

Forward = Callable[[], Tensor]
Recorder = Callable[[Forward], Forward]
"""Turns a function into one that repeats its work on the same memory."""

LARGEST_BATCH = 512
CROSS_BLOCKS = 8192
"""The longest cross-attention memory that a graph reads, unless the context is longer."""

# The buffer has a column for each sequence, and these lines. The positions' axes follow, and then the block tables: a
# line for each entry, alternating with the cross-attention table's. A step thus uploads only as much as it uses.
TOKEN_IDS, ROWS, OFFSETS, SLOTS, FIRST, END, CROSS_FIRST, CROSS_END, POSITIONS = range(9)


class CudaRecorder:
    """Its graphs share their working memory, so a result must be used before the next replay."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def warm_up(self, forward: Forward) -> None:
        """Run the function once, so that kernels compile and libraries set up this stream outside the capture."""
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            forward()

    def capture(self, forward: Forward) -> Forward:
        graph = torch.cuda.CUDAGraph()
        collecting = gc.isenabled()
        gc.disable()  # Collecting an older graph would break this capture.
        try:
            # The outer block puts the stream back, which the inner one does not do when a capture fails.
            with (
                torch.cuda.stream(self._stream),
                torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
            ):
                result = forward()
        finally:
            if collecting:
                gc.enable()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


def batch_sizes(most: int) -> list[int]:
    most = min(most, LARGEST_BATCH)
    return [size for size in (1, 2, 4, 8, *range(16, most, 16)) if size < most] + [most]


class DecodeGraphs:
    """A column of zeros is padding: token 0, which writes to block 0 and sees nothing."""

    def __init__(
        self, model: Model, caches: Sequence[Tensor], like: Tensor, sampler: Sampler, limits: Limits, record: Recorder
    ) -> None:
        """Every rank of a stage calls this at once, since the graphs hold collectives."""
        self._model, self._caches, self._sampler = model, caches, sampler
        self._sizes = batch_sizes(min(limits.batch, limits.step_tokens))
        self._tables = POSITIONS + model.position_axes
        self._width = max(blocks_for(limits.context), CROSS_BLOCKS * model.cross_attends)
        self._lines = self._tables + self._width * (1 + model.cross_attends)
        most = self._sizes[-1]
        self._buffer = like.new_zeros(self._lines * most, dtype=torch.int64)
        self._starts = torch.arange(most + 1, device=like.device)
        self._carried = None if model.placement.is_first else like.new_zeros(most, model.carry_width)
        # The largest first, so that the others fit in the memory that it took.
        self._replays = {
            (size, crosses): record(partial(self._forward, size, crosses))
            for size in reversed(self._sizes)
            for crosses in ((True, False) if model.cross_attends else (False,))
        }

    @property
    def kinds(self) -> list[tuple[int, bool]]:
        """Each graph's batch size, and whether it has cross-attention."""
        return list(self._replays)

    def covers(self, step: StepArrays) -> bool:
        decodes = len(step.rows) == len(step.paging.counts) <= self._sizes[-1] and not step.media
        is_plain = step.tags is None and step.seats is None
        return decodes and is_plain and (step.cross is None or step.cross.tables.shape[1] <= self._width)

    def run(self, step: StepArrays, carried: Tensor | None) -> Tensor:
        """The result is overwritten by the next call."""
        count, paging, cross = len(step.rows), step.paging, step.cross
        size = self._sizes[bisect_left(self._sizes, count)]
        tables = [paging.tables] if cross is None else [paging.tables, cross.tables]
        used = size * (self._tables + len(tables) * max(table.shape[1] for table in tables))
        host = staging_buffer(used, torch.int64, self._buffer.device)
        lines = host.numpy().reshape(-1, size)
        lines.fill(0)
        lines = lines[:, :count]
        lines[:CROSS_FIRST] = step.token_ids, step.rows, step.offsets, paging.slots, paging.first, paging.end
        if cross is not None:
            lines[CROSS_FIRST:POSITIONS] = cross.first, cross.end
        lines[POSITIONS : self._tables] = step.positions
        for index, table in enumerate(tables):
            lines[self._tables + index :: len(tables)][: table.shape[1]] = table.T
        self._buffer[:used].copy_(host, non_blocking=True)
        if self._carried is not None and carried is not None:
            self._carried[:count] = carried
        return self._replays[size, cross is not None]()[:count]

    def _forward(self, size: int, crosses: bool) -> Tensor:
        lines = self._buffer[: self._lines * size].view(-1, size)

        def paging(slots: Tensor, table: int, first: int, end: int) -> Paging:
            tables = lines[self._tables + table :: 1 + crosses][: self._width].T
            lengths = [self._width * BLOCK_SIZE] * size
            return Paging(slots, tables, self._starts[: size + 1], lines[first], lines[end], [1] * size, lengths)

        batch = Batch(
            self._sampler.resolve(lines[TOKEN_IDS], lines[ROWS], lines[OFFSETS]),
            lines[POSITIONS : self._tables],
            None,
            self._caches,
            paging(lines[SLOTS], 0, FIRST, END),
            cross=paging(lines[SLOTS, :0], 1, CROSS_FIRST, CROSS_END) if crosses else None,
        )
        hidden: Tensor = self._model(batch, None if self._carried is None else self._carried[:size])
        return hidden
