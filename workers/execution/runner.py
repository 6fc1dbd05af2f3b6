"""Runs one plan on one rank."""

import numpy as np
import torch
from torch import Tensor

from shardline.models.blocks.pixels import upload
from shardline.models.contract.model import Batch, Model
from shardline.models.contract.prompt import Indices
from shardline.models.kernels.layout import Paging
from shardline.workers.collectives.pipeline import Pipe
from shardline.workers.execution.encoder import Encoder
from shardline.workers.execution.rows import PagingArrays, RowTable, StepArrays
from shardline.workers.execution.sampler import Pending, Sampler
from shardline.workers.scheduling.plan import IN_FLIGHT, Plan
from shardline.workers.settings import Limits


class Runner:
    def __init__(self, model: Model, cache: Tensor, limits: Limits, pipe: Pipe) -> None:
        """`cache` is the layers' caches, stacked."""
        self._model = model
        self._caches = cache.unbind()
        self._device, self._dtype = cache.device, cache.dtype
        self._pipe = pipe
        self._rows = RowTable(limits.batch, limits.context, model.position_axes)
        self._encoder = Encoder(model, cache)
        self._sampler = Sampler(limits.batch, limits.context, self._device)

    @torch.inference_mode()
    def launch(self, plan: Plan) -> Pending:
        """Queue a step on the device. Only the last stage of a pipeline has samples."""
        model, placement = self._model, self._model.placement
        step = self._rows.prepare(plan)
        for admission in plan.admissions:
            self._sampler.admit(admission)
        batch = self._batch(step)
        if model.encodes:
            if plan.encode:
                self._encoder.encode(plan.encode)
            batch.media = self._encoder.gather(step.media) if step.media else None
            self._encoder.forget(plan.forget)

        carried = None
        if not placement.is_first:
            carried = torch.empty(len(step.rows), model.carry_width, dtype=self._dtype, device=self._device)
            self._pipe.receive(carried)
        hidden = model(batch, carried)
        if not placement.is_last:
            self._pipe.send(hidden)
        if not placement.is_last or not len(step.sampled):
            return list
        if len(step.sampled) < len(hidden):
            hidden = hidden[self._upload(step.sampled)]
        rows, positions = step.rows[step.sampled].tolist(), (step.offsets[step.sampled] + 1).tolist()
        return self._sampler.sample(model.logits(hidden), rows, positions)

    def _batch(self, step: StepArrays) -> Batch:
        token_ids = self._upload(step.token_ids)
        if (step.token_ids == IN_FLIGHT).any():
            sampled = self._sampler.history[tuple(self._upload(np.stack([step.rows, step.offsets])))]
            token_ids = torch.where(token_ids == IN_FLIGHT, sampled, token_ids)
        return Batch(
            token_ids,
            self._upload(step.positions),
            self._upload(step.tags),
            self._caches,
            self._paging(step.paging),
            media_index=None if step.media_index is None else self._upload(step.media_index),
            cross=None if step.cross is None else self._paging(step.cross),
        )

    def _paging(self, host: PagingArrays) -> Paging:
        slots, tables, starts, first, end = map(
            self._upload, (host.slots, host.tables, host.starts, host.first, host.end)
        )
        return Paging(slots, tables, starts, first, end, host.counts, host.lengths)

    def _upload(self, array: Indices) -> Tensor:
        return upload(array, self._device)
