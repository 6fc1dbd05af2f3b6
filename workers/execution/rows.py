"""What a rank knows about each running request, and how a plan becomes the arrays of a batch."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardline.models.contract.blocks import BLOCK_SIZE, blocks_for
from shardline.models.contract.prompt import Indices, Prompt
from shardline.workers.scheduling.plan import Admission, Chunk, Plan


@dataclass
class PagingArrays:
    """`Paging`, on the host."""

    slots: Indices
    tables: Indices
    starts: Indices
    first: Indices
    end: Indices
    counts: list[int]
    lengths: list[int]


class MediaRows(NamedTuple):
    """Some of an encoded piece's embeddings."""

    key: bytes
    rows: slice


class SeatArrays(NamedTuple):
    """`Seating`, on the host."""

    tokens: Indices
    sequences: Indices
    media: Indices


@dataclass
class StepArrays:
    """`Batch`, on the host."""

    token_ids: Indices
    rows: Indices
    """For each token, its request's row."""
    offsets: Indices
    """For each token, its index in its request."""
    positions: Indices
    tags: Indices | None
    paging: PagingArrays
    cross: PagingArrays | None
    media: list[MediaRows]
    media_index: Indices | None
    sampled: Indices
    """The tokens whose logits are wanted."""
    seats: SeatArrays | None = None
    """None if no request has an adapter."""


class RowTable:
    def __init__(self, rows: int, context: int, position_axes: int) -> None:
        self._axes = position_axes
        self._admissions: dict[int, Admission] = {}
        self._tables = np.zeros((rows, blocks_for(context)), np.int64)
        self._block_counts = [0] * rows
        self._prompt_lengths = np.zeros(rows, np.int64)
        self._shifts = np.zeros(rows, np.int64)  # An answer token's rotary position, less its index.
        self._seats: dict[int, int] = {}  # Of the rows that have an adapter.

    def prepare(self, plan: Plan) -> StepArrays:
        for admission in plan.admissions:
            self._admit(admission)
        chunks = plan.chunks
        for chunk in chunks:
            if chunk.new_blocks:
                self._extend(chunk.row, chunk.new_blocks)
        counts = [len(chunk.token_ids) for chunk in chunks]
        lengths = [chunk.start + count for chunk, count in zip(chunks, counts, strict=True)]
        starts = np.cumsum([0, *counts])
        chunk_rows = np.array([chunk.row for chunk in chunks])
        rows = chunk_rows.repeat(counts)
        offsets = np.arange(starts[-1]) + (lengths - starts[1:]).repeat(counts)
        slots = self._tables[rows, offsets // BLOCK_SIZE] * BLOCK_SIZE + offsets % BLOCK_SIZE
        tables = self._tables[chunk_rows, : blocks_for(max(lengths))]
        step = StepArrays(
            token_ids=np.array([token for chunk in chunks for token in chunk.token_ids]),
            rows=rows,
            offsets=offsets,
            positions=np.tile(offsets + self._shifts[rows], (self._axes, 1)),
            tags=None,
            paging=PagingArrays(slots, tables, starts, np.zeros_like(offsets), offsets + 1, counts, lengths),
            cross=None,
            media=[],
            media_index=None,
            sampled=starts[1:][[chunk.samples for chunk in chunks]] - 1,
        )
        for index in np.flatnonzero(offsets[starts[:-1]] < self._prompt_lengths[chunk_rows]):
            self._add_prompt(step, chunks[index], starts[index])
        if any(self._admissions[chunk.row].cross_blocks for chunk in chunks):
            self._add_cross(step, plan)
        if self._seats and any(chunk.row in self._seats for chunk in chunks):
            self._add_seats(step, plan)
        return step

    def _admit(self, admission: Admission) -> None:
        row, prompt = admission.row, admission.prompt
        self._admissions[row] = admission
        self._seats.pop(row, None)
        if prompt.adapter:
            assert prompt.seat, "A request with an adapter must be given a seat before it is scheduled."
            self._seats[row] = prompt.seat.index
        self._tables[row, : self._block_counts[row]] = 0
        self._block_counts[row] = 0
        self._extend(row, admission.blocks)
        self._prompt_lengths[row] = len(prompt.token_ids)
        self._shifts[row] = 0 if prompt.positions is None else prompt.positions.max() + 1 - len(prompt.token_ids)

    def _extend(self, row: int, blocks: list[int]) -> None:
        held = self._block_counts[row]
        self._tables[row, held : held + len(blocks)] = blocks
        self._block_counts[row] += len(blocks)

    def _add_prompt(self, step: StepArrays, chunk: Chunk, at: int) -> None:
        """Fill in the positions, tags and media of a chunk that begins inside its prompt."""
        prompt = self._admissions[chunk.row].prompt
        start, end = chunk.start, min(chunk.start + len(chunk.token_ids), len(prompt.token_ids))
        if prompt.positions is not None:
            step.positions[:, at : at + end - start] = prompt.positions[:, start:end]
        if prompt.tags is not None and prompt.tags[start:end].any():
            if step.tags is None:
                step.tags = np.zeros_like(step.offsets)
            step.tags[at : at + end - start] = prompt.tags[start:end]
        for span in () if prompt.cross_length else prompt.spans:
            rows = slice(*span.positions.searchsorted([start, end]))
            if rows.stop > rows.start:
                index = span.positions[rows] + (at - start)
                step.media.append(MediaRows(span.key, rows))
                step.media_index = index if step.media_index is None else np.concatenate([step.media_index, index])

    def _add_seats(self, step: StepArrays, plan: Plan) -> None:
        sequences = np.array([self._seats.get(chunk.row, -1) for chunk in plan.chunks])
        admitted = np.array([self._seats.get(each.row, -1) for each in plan.admissions], np.int64)
        memories = np.array([each.prompt.cross_length for each in plan.admissions], np.int64)
        step.seats = SeatArrays(sequences.repeat(step.paging.counts), sequences, admitted.repeat(memories))

    def _add_cross(self, step: StepArrays, plan: Plan) -> None:
        slots = [np.zeros(0, np.int64)]
        for admission in plan.admissions:
            for span in admission.prompt.spans:
                blocks = np.array(admission.cross_blocks)[span.positions // BLOCK_SIZE]
                slots.append(blocks * BLOCK_SIZE + span.positions % BLOCK_SIZE)
                step.media.append(MediaRows(span.key, slice(None)))
        admissions = [self._admissions[chunk.row] for chunk in plan.chunks]
        tables = np.zeros((len(admissions), max(len(admission.cross_blocks) for admission in admissions)), np.int64)
        for table, admission in zip(tables, admissions, strict=True):
            table[: len(admission.cross_blocks)] = admission.cross_blocks
        offsets = np.split(step.offsets, step.paging.starts[1:-1])
        first, end = np.hstack([_visible(each.prompt, at) for each, at in zip(admissions, offsets, strict=True)])
        lengths = [admission.prompt.cross_length for admission in admissions]
        step.cross = PagingArrays(
            np.concatenate(slots), tables, step.paging.starts, first, end, step.paging.counts, lengths
        )


def _visible(prompt: Prompt, offsets: Indices) -> Indices:
    if prompt.cross_ranges is None:
        return np.zeros((2, len(offsets)), np.int64)
    return prompt.cross_ranges.take(offsets, axis=1, mode="clip")
