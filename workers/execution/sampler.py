"""Chooses tokens from (seed, position, logits) alone, so that any replica can continue any stream."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from shardline.models import kernels
from shardline.models.transfer import upload
from shardline.workers.execution.staging import upload_all
from shardline.workers.requests import Logprobs, Sample, Sampling
from shardline.workers.scheduling.plan import IN_FLIGHT, Admission

Pending = Callable[[], list[Sample]]
"""Waits for a step's samples."""


class Sampler:
    def __init__(self, rows: int, context: int, device: torch.device) -> None:
        self._device = device
        self.history = torch.empty(rows, context, dtype=torch.int32, device=device)
        """Each row's tokens. A step finds its input here while the step that sampled it is still in flight."""
        self._bans = (torch.arange(256)[:, None] >> torch.arange(8) & 1).float().log().to(device)
        """For each byte of a mask, what it adds to eight logits."""
        self._sampling: dict[int, Sampling] = {}
        self._prompt_lengths: dict[int, int] = {}

    def admit(self, admission: Admission) -> None:
        row, prompt = admission.row, admission.prompt.token_ids
        self._sampling[row], self._prompt_lengths[row] = admission.sampling, len(prompt)
        if admission.sampling.is_penalised:
            tokens = prompt + admission.answer
            self.history[row, : len(tokens)] = self._upload(tokens, np.int32)

    def resolve(self, token_ids: Tensor, rows: Tensor, offsets: Tensor) -> Tensor:
        """Fill in the tokens that the scheduler has not seen yet."""
        return torch.where(token_ids == IN_FLIGHT, self.history[rows, offsets], token_ids)

    def sample(
        self, logits: Tensor, rows: list[int], positions: list[int], masks: Mapping[int, bytes] | None = None
    ) -> Pending:
        """`positions` are those of the tokens to choose. `masks` are the plan's. `logits` may be overwritten."""
        settings = [self._sampling[row] for row in rows]
        logits = logits.float()
        wanted = [each.logprobs for each in settings if each.logprobs is not None]
        logprobs = logits.log_softmax(-1) if wanted else None
        if penalised := [index for index, each in enumerate(settings) if each.is_penalised]:
            self._penalise(logits, penalised, [rows[i] for i in penalised], [positions[i] for i in penalised])
        if masks:
            self._restrict(logits, [rows.index(row) for row in masks], list(masks.values()))
        arrays = _draw_arguments(settings, positions) if any(each.temperature for each in settings) else []
        places, *arguments = upload_all([np.array([rows, positions], np.int64), *arrays], self._device)
        tokens = kernels.sample(logits, *arguments) if arguments else _argmax(logits)
        self.history[places[0], places[1]] = tokens.int()
        results = [tokens]
        if logprobs is not None:
            results += [logprobs.gather(1, tokens[:, None])[:, 0], *logprobs.topk(max(wanted))]
        download = _download(results)
        return lambda: _samples(settings, *download())

    def _penalise(self, logits: Tensor, which: list[int], rows: list[int], lengths: list[int]) -> None:
        """Repetition counts the prompt and the answer, as in transformers. The other two count the answer alone."""
        integers = [which, rows, lengths, [self._prompt_lengths[row] for row in rows]]
        index, table_rows, length, prompt_length = self._upload(integers, np.int64)
        amounts = [
            (s.repetition_penalty, s.frequency_penalty, s.presence_penalty)
            for s in map(self._sampling.__getitem__, rows)
        ]
        repetition, frequency, presence = self._upload(amounts, np.float32).split(1, 1)

        vocabulary = logits.shape[1]
        at = torch.arange(max(lengths), device=self._device)
        tokens = self.history[table_rows, : len(at)].long().masked_fill_(at >= length[:, None], vocabulary)
        is_answer = (at >= prompt_length[:, None]) & (tokens < vocabulary)
        # Padding, and placeholders that have no logit, repeat another token of their row and count for nothing.
        tokens = tokens.where(tokens < vocabulary, tokens.amin(1, keepdim=True).clamp_(max=vocabulary - 1))
        counts = logits.new_zeros(len(rows), vocabulary).scatter_add_(1, tokens, is_answer.float()).gather(1, tokens)
        x = logits[index[:, None], tokens]
        x = torch.where(x > 0, x / repetition, x * repetition)
        logits[index[:, None], tokens] = x - frequency * counts - presence * (counts > 0)

    def _restrict(self, logits: Tensor, which: list[int], masks: list[bytes]) -> None:
        # A model may have more logits than its tokenizer has tokens, or fewer.
        vocabulary = logits.shape[1]
        width = -(-vocabulary // 8)
        packed = self._upload([np.frombuffer(mask[:width].ljust(width, b"\0"), np.uint8) for mask in masks], np.uint8)
        bans = F.embedding(packed.int(), self._bans).flatten(1)[:, :vocabulary]
        logits.index_add_(0, self._upload(which, np.int64), bans)

    def _upload(self, values: Any, dtype: type[np.generic]) -> Tensor:
        return upload(np.array(values, dtype), self._device)


def _draw_arguments(settings: Sequence[Sampling], positions: Sequence[int]) -> list[NDArray[Any]]:
    return [
        np.array([each.temperature for each in settings], np.float32),
        np.array([each.top_k for each in settings], np.int32),
        np.array([each.top_p for each in settings], np.float32),
        np.array([each.min_p for each in settings], np.float32),
        np.array([noise_key(each.seed, position) for each, position in zip(settings, positions, strict=True)]),
    ]


def _argmax(logits: Tensor) -> Tensor:
    # On a CPU, NumPy's is vectorised and PyTorch's is not.
    return torch.from_numpy(logits.numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)


def noise_key(seed: int, position: int) -> Any:
    return np.frombuffer(hashlib.blake2b(f"{seed}/{position}".encode(), digest_size=8).digest(), "<i4")


def _download(tensors: list[Tensor]) -> Callable[[], list[Any]]:
    """Start copying to the host. The result waits for that copy, and not for steps that were queued after it."""
    if tensors[0].is_cpu:
        return lambda: [tensor.tolist() for tensor in tensors]
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    copied = torch.cuda.current_stream().record_event()

    def wait() -> list[Any]:
        copied.synchronize()
        return [copy.tolist() for copy in copies]

    return wait


def _samples(settings: Sequence[Sampling], tokens: list[int], *logprobs: Any) -> list[Sample]:
    if not logprobs:
        return [Sample(token, None) for token in tokens]
    return [
        Sample(
            token,
            None if each.logprobs is None else Logprobs(chosen, list(zip(ids, top, strict=True))[: each.logprobs]),
        )
        for each, token, chosen, top, ids in zip(settings, tokens, *logprobs, strict=True)
    ]
