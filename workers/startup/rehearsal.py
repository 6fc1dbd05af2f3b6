"""Made-up steps, which a starting rank runs to check its fast paths and to measure its memory."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count

import numpy as np
import torch
from torch import Tensor

from shardline.models.contract.blocks import BLOCK_SIZE, blocks_for
from shardline.models.contract.model import Model
from shardline.models.contract.prompt import Piece, Prompt
from shardline.workers.collectives.pipeline import Pipe
from shardline.workers.execution.cache import allocate_cache
from shardline.workers.execution.runner import Runner
from shardline.workers.requests import Sampling
from shardline.workers.scheduling.plan import Admission, Chunk, Plan
from shardline.workers.settings import Limits

PREFIX_BLOCKS = 12
"""Made-up requests share a prefix of noise, long enough that attention takes several tiles of keys."""
PROMPT_TOKENS = 150
"""A made-up prompt of this length makes the kernels take the tiles that they use for long ones."""
TOKEN_IDS = 200
"""Every vocabulary has at least this many tokens."""
GREEDY = Sampling(max_tokens=1)
COSTLIEST = Sampling(max_tokens=1, temperature=1, top_k=50, top_p=0.9, repetition_penalty=1.1, logprobs=1)


class Rehearsal:
    """Runs made-up steps on a cache of their own. Every rank of a replica runs the same ones at once."""

    def __init__(self, model: Model, like: Tensor, limits: Limits, pipe: Pipe | None) -> None:
        self._model, self._like, self._limits, self._pipe = model, like, limits, pipe
        self._most_rows = min(limits.batch, limits.step_tokens)

    def run_every_kernel(self) -> None:
        """Run small steps that between them launch every variant of every kernel that serving needs."""
        prompt = min(PROMPT_TOKENS, self._limits.step_tokens, self._limits.context - 1)
        batches = [prompt], [min(2, prompt)], [1] * self._most_rows, [1]
        plans = [self._plan(counts) for counts in batches]
        for piece in self._model.small_pieces():
            plans[0].encode |= _copies(piece, self._model.placement.group.size)
        self._run(plans)

    def run_largest_step(self) -> int:
        """Run the step that needs the most memory, and return the bytes of the KV cache that it ran on."""
        longest = min(self._limits.step_tokens // self._most_rows, self._limits.context - 1)
        plan = self._plan([longest] * self._most_rows)
        for piece in self._model.largest_pieces():
            plan.encode |= _copies(piece, max(1, self._limits.step_patches // piece.cost))
        return self._run([plan])

    def _plan(self, counts: Sequence[int]) -> Plan:
        prefix_blocks = min(PREFIX_BLOCKS, (self._limits.context - 1 - max(counts)) // BLOCK_SIZE)
        return made_up_plan(counts, prefix_blocks, crosses=self._model.cross_attends, is_costly=True)

    def _run(self, plans: Sequence[Plan]) -> int:
        blocks = 1 + max(plan.admissions[-1].blocks[-1] for plan in plans)
        cache = allocate_cache(self._model.cache_spec, blocks, self._like)
        fill_prefix(cache)
        runner = Runner(self._model, self._like, cache, replace(self._limits, blocks=blocks), self._pipe)
        for plan in plans:
            runner.launch(plan)()
        return cache.nbytes


def made_up_plan(counts: Sequence[int], prefix_blocks: int, crosses: bool, is_costly: bool) -> Plan:
    """Make a step in which each request runs its count of tokens after a shared prefix.

    With `crosses`, the prefix is each request's cross-attention memory too. With `is_costly`, the requests use every
    part of the sampler, and every other token is tagged, since that may take a second set of experts.
    """
    plan, random = Plan(), np.random.default_rng(0)
    prefix, start = list(range(1, 1 + prefix_blocks)), prefix_blocks * BLOCK_SIZE
    free_blocks = count(1 + prefix_blocks)
    for row, tokens in enumerate(counts):
        prompt = Prompt(random.integers(TOKEN_IDS, size=start + tokens).tolist())
        if is_costly:
            prompt.tags = (row + np.arange(start + tokens)) % 2
        if crosses:
            prompt.cross_length, prompt.cross_ranges = start, np.array([[0], [start]])
        sampling = replace(COSTLIEST, seed=row) if is_costly else GREEDY
        blocks = prefix + [next(free_blocks) for _ in range(blocks_for(tokens))]
        plan.admissions.append(Admission(row, prompt, [], sampling, blocks, prefix if crosses else []))
        plan.chunks.append(Chunk(row, start, prompt.token_ids[start:], [], samples=True))
    return plan


def fill_prefix(cache: Tensor) -> None:
    """Fill the blocks of the made-up requests' prefix with noise, so that a kernel that misreads them is found out."""
    cache[:, 1 : 1 + PREFIX_BLOCKS].normal_(generator=torch.Generator(cache.device).manual_seed(0))


def _copies(piece: Piece, copies: int) -> dict[bytes, Piece]:
    return {f"{piece.modality}{copy}".encode(): piece for copy in range(copies)}
