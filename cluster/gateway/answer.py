"""Turns a replica's outputs into the messages that a client gets."""

from collections.abc import Sequence

from shardline.cluster.gateway.card import Card
from shardline.cluster.gateway.text import TextStream
from shardline.models.errors import InputError
from shardline.protos import inference_pb2 as pb
from shardline.workers.requests import Logprobs, Output


class Answer:
    def __init__(self, card: Card, stops: Sequence[str], prompt_tokens: int) -> None:
        self._card = card
        self._text = TextStream(card.decode, list(stops))
        self._usage = pb.Usage(prompt_tokens=prompt_tokens)

    def delta(self, outputs: list[Output]) -> pb.GenerateResponse:
        """The message for the next outputs. If it has a `finish_reason`, it is the last."""
        delta, usage = pb.GenerateResponse(), self._usage
        texts: list[str] = []
        if not usage.completion_tokens:
            usage.cached_tokens = outputs[0].cached_tokens
        for _, token, logprobs, finish, _ in outputs:
            if finish == "stuck":
                count = usage.completion_tokens + len(texts)
                raise InputError(
                    f"sampling.json_schema is too complex to follow, or allows nothing, after {count} tokens."
                )
            delta.token_ids.append(token)
            texts.append(self._text.push(None if finish == "stop" else token, is_last=bool(finish)))
            if logprobs:
                self._add_logprobs(delta, token, logprobs)
            if finish or self._text.has_stopped:
                delta.finish_reason = "stop" if self._text.has_stopped else str(finish)
                break
        delta.text = "".join(texts)
        usage.completion_tokens += len(texts)
        if delta.finish_reason:
            delta.usage.CopyFrom(usage)
        return delta

    def _add_logprobs(self, delta: pb.GenerateResponse, token: int, logprobs: Logprobs) -> None:
        decode = self._card.decode
        chosen = delta.logprobs.add(token_id=token, text=decode([token], False), logprob=logprobs.chosen)
        for other, logprob in logprobs.top:
            chosen.top.add(token_id=other, text=decode([other], False), logprob=logprob)
