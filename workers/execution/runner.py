"""Runs one plan on one rank."""

import torch
from torch import Tensor

from shardline.models.contract.model import Batch, Model
from shardline.models.kernels.layout import Paging
from shardline.workers.collectives.pipeline import Pipe
from shardline.workers.execution.adapters import Adapters
from shardline.workers.execution.encoder import Encoder
from shardline.workers.execution.graphs import DecodeGraphs, Recorder
from shardline.workers.execution.rows import RowTable, StepArrays
from shardline.workers.execution.sampler import Pending, Sampler
from shardline.workers.execution.staging import upload_all
from shardline.workers.execution.tapes import DecodeTapes
from shardline.workers.scheduling.plan import IN_FLIGHT, Plan
from shardline.workers.settings import Limits


class Runner:
    def __init__(self, model: Model, like: Tensor, cache: Tensor, limits: Limits, pipe: Pipe | None) -> None:
        """`like` has the activations' type and device. `cache` is the layers' caches, stacked."""
        self._model = model
        self._caches = cache.unbind()
        self._like, self._device, self._limits = like, like.device, limits
        self._pipe = pipe
        self._rows = RowTable(limits.batch, limits.context, model.position_axes)
        self._encoder = Encoder(model, like)
        self._adapters = Adapters(model, like)
        self._sampler = Sampler(limits.batch, limits.context, self._device)
        self.graphs: DecodeGraphs | None = None
        # Only a CPU's rounded formats have a narrower cache, and only they are compiled throughout.
        self.tapes = DecodeTapes() if cache.dtype is not like.dtype else None

    def record_graphs(self, record: Recorder) -> DecodeGraphs:
        """Record the decode steps. They are replayed once the result is put in `graphs`."""
        return DecodeGraphs(self._model, self._caches, self._like, self._sampler, self._limits, record)

    @torch.inference_mode()
    def launch(self, plan: Plan) -> Pending:
        """Queue a step on the device. Only the last stage of a pipeline has samples."""
        step, hidden = self.run_layers(plan)
        if not self._model.placement.is_last or not len(step.sampled):
            return list
        if len(step.sampled) < len(hidden):
            hidden = hidden[upload_all([step.sampled], self._device)[0]]
        rows, positions = step.rows[step.sampled].tolist(), (step.offsets[step.sampled] + 1).tolist()
        return self._sampler.sample(self._model.logits(hidden), rows, positions, plan.masks)

    def run_layers(self, plan: Plan) -> tuple[StepArrays, Tensor]:
        """Run this stage's towers and layers, and return the step's arrays with its hidden states."""
        model, placement = self._model, self._model.placement
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)  # Each thread has its own, and Triton launches there.
        step = self._rows.prepare(plan)
        for admission in plan.admissions:
            self._sampler.admit(admission)
        self._adapters.admit(plan.admissions)
        media = None
        if model.encodes:
            if plan.encode:
                self._encoder.encode(plan.encode)
            media = self._encoder.gather(step.media) if step.media else None
            self._encoder.forget(plan.forget)

        carried = None
        if self._pipe and not placement.is_first:
            carried = self._like.new_empty(len(step.rows), model.carry_width)
            self._pipe.receive(carried)
        hidden = self._forward(step, media, carried)
        if self._pipe and not placement.is_last:
            self._pipe.send(hidden.clone())  # A replay may overwrite it before it is sent.
        return step, hidden

    def _forward(self, step: StepArrays, media: Tensor | None, carried: Tensor | None) -> Tensor:
        if self.graphs and self.graphs.covers(step):
            return self.graphs.run(step, carried)
        self._adapters.restack(step)

        def forward() -> Tensor:
            with self._adapters.applied(step):
                return self._model.forward(self._batch(step, media), carried)

        return self.tapes.run(forward, step, carried, self._adapters.stack) if self.tapes else forward()

    def _batch(self, step: StepArrays, media: Tensor | None) -> Batch:
        """The step on the device."""
        pagings = [step.paging] if step.cross is None else [step.paging, step.cross]
        arrays = [step.token_ids, step.rows, step.offsets, step.positions]
        for host in pagings:
            arrays += [host.slots, host.tables, host.starts, host.first, host.end]
        arrays += [each for each in (step.media_index, step.tags) if each is not None]
        token_ids, rows, offsets, positions, *rest = upload_all(arrays, self._device)
        tags = None if step.tags is None else rest.pop()
        if (step.token_ids == IN_FLIGHT).any():
            token_ids = self._sampler.resolve(token_ids, rows, offsets)
        uploaded = []
        for host in pagings:
            slots, tables, starts, first, end, *rest = rest
            uploaded.append(Paging(slots, tables, starts, first, end, host.counts, host.lengths))
        media_index, cross = rest[0] if rest else None, None if step.cross is None else uploaded[1]
        return Batch(token_ids, positions, tags, self._caches, uploaded[0], media, media_index, cross)
