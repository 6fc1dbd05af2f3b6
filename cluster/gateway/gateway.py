"""The one path that every request takes, whichever protocol it came by."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from shardline.cluster.config import ClusterConfig
from shardline.cluster.gateway.admission import Admission
from shardline.cluster.gateway.budget import Budget, Hold
from shardline.cluster.gateway.card import Card
from shardline.cluster.gateway.directory import Directory, Served
from shardline.cluster.gateway.errors import quoted
from shardline.cluster.gateway.intake import Intake
from shardline.cluster.gateway.text import TextStream
from shardline.cluster.gateway.validation import check_messages, read_options, read_sampling, with_schema
from shardline.cluster.media.cache import MediaCache
from shardline.models.contract.prompt import Adapter, Item, Message
from shardline.models.errors import InputError
from shardline.protos import inference_pb2 as pb
from shardline.workers.requests import Logprobs, Request, Sampling

Deltas = AsyncGenerator[pb.GenerateResponse, None]

CLIP_TOKENS = 1024
"""Far more than anyone says in one clip, but an end to a model that repeats itself."""


class Gateway:
    def __init__(self, directory: Directory, media: MediaCache, config: ClusterConfig, budget: Budget) -> None:
        self.directory, self.media, self.config = directory, media, config
        self.budget = budget
        self._admission = Admission(directory, config.limits)

    async def generate(self, request: pb.GenerateRequest, tenant: bytes) -> Deltas:
        """Close the generator to cancel the request."""
        with self._admission.admit(request.model, tenant) as served, Hold(self.budget) as hold:
            adapter = served.spec.adapter(request.model)
            card = await asyncio.shield(served.card)
            check_messages(request.messages, card, self.config.limits)
            sampling = read_sampling(request.sampling, card, self.config.limits)
            sampling = await with_schema(sampling, request.sampling, card)
            intake = Intake(self.media, self.config, card, read_options(request.media_options, card), tenant, hold)
            messages = await intake.messages(request.messages)
            answer = _answer(served, adapter, card, messages, sampling, request.sampling.stop, tenant)
            async with aclosing(answer) as deltas:
                async for delta in deltas:
                    yield delta

    async def transcribe(self, request: pb.TranscribeRequest, tenant: bytes) -> pb.TranscribeResponse:
        with self._admission.admit(request.model, tenant) as served, Hold(self.budget) as hold:
            adapter = served.spec.adapter(request.model)
            card = await asyncio.shield(served.card)
            card.prompter.check_counts(["audio"])
            languages = (_language(getattr(request, field), field) for field in ("language", "target_language"))
            instruction = card.prompter.transcription(*languages)
            if request.sampling.json_schema:
                raise InputError("sampling.json_schema does not apply to a transcription.")
            asked = pb.Sampling(temperature=0, max_tokens=CLIP_TOKENS)
            asked.MergeFrom(request.sampling)
            sampling = read_sampling(asked, card, self.config.limits)
            intake = Intake(self.media, self.config, card, {}, tenant, hold)
            clips = await intake.items(request.audio, "audio", "audio", in_clips=True)
            turns = [[Message("user", [instruction, clip])] for clip in clips]
            tasks = [
                asyncio.create_task(whole(_answer(served, adapter, card, each, sampling, asked.stop, tenant)))
                for each in turns
            ]
            try:
                answers = await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()
        counts = {key: sum(getattr(each.usage, key) for each in answers) for key in pb.Usage.DESCRIPTOR.fields_by_name}
        return pb.TranscribeResponse(
            text=" ".join(filter(None, (each.text.strip() for each in answers))),
            usage=pb.Usage(**counts),
            finish_reason="length" if any(each.finish_reason == "length" for each in answers) else "stop",
        )

    async def list_models(self) -> pb.ListModelsResponse:
        models = []
        for _, served in sorted(self.directory.models.items()):
            if served.would_answer:
                card, routing = await served.card, served.route.routing
                contexts = [card.context, routing.spec.max_context or card.context]
                context = min(contexts + [endpoint.limits.context for endpoint in routing.endpoints.values()])
                for name in routing.spec.names:
                    models.append(pb.ModelInfo(name=name, modalities=card.prompter.takes, context_tokens=context))
        return pb.ListModelsResponse(models=models)


async def whole(deltas: Deltas) -> pb.GenerateResponse:
    answer, texts = pb.GenerateResponse(), []
    async with aclosing(deltas):
        async for delta in deltas:
            answer.MergeFrom(delta)
            texts.append(delta.text)
    answer.text = "".join(texts)
    return answer


async def _answer(
    served: Served,
    adapter: Adapter | None,
    card: Card,
    messages: list[Message],
    sampling: Sampling,
    stops: Sequence[str],
    tenant: bytes,
) -> Deltas:
    prompt = await asyncio.to_thread(card.prompter.prompt, messages)
    prompt.adapter = adapter
    text, count, cached = TextStream(card.decode, list(stops)), 0, None
    request = Request(0, prompt, sampling, tenant=tenant)
    async with aclosing(served.route.stream(request, _affinity(messages))) as stream:
        async for outputs in stream:
            delta = pb.GenerateResponse()
            for _, token, logprobs, finish, cached_tokens in outputs:
                if finish == "stuck":
                    raise InputError(
                        f"sampling.json_schema is too complex to follow, or allows nothing, after {count} tokens."
                    )
                count, cached = count + 1, cached_tokens if cached is None else cached
                delta.token_ids.append(token)
                delta.text += text.push(None if finish == "stop" else token, is_last=bool(finish))
                if logprobs:
                    delta.logprobs.append(_logprobs(card, token, logprobs))
                if finish := "stop" if text.has_stopped else finish:
                    delta.finish_reason = finish
                    usage = pb.Usage(prompt_tokens=len(prompt.token_ids), completion_tokens=count, cached_tokens=cached)
                    delta.usage.CopyFrom(usage)
                    yield delta
                    return
            yield delta


def _affinity(messages: list[Message]) -> int:
    """The same for every turn of a conversation, and for every question about one image."""
    opening = next((message for message in messages if message.role == "user"), messages[0])
    return hash(next((part.digest for part in opening.parts if isinstance(part, Item)), None) or tuple(opening.parts))


def _logprobs(card: Card, token: int, logprobs: Logprobs) -> pb.TokenLogprob:
    def entry(token_id: int, logprob: float) -> pb.TokenLogprob:
        return pb.TokenLogprob(token_id=token_id, text=card.decode([token_id], False), logprob=logprob)

    chosen = entry(token, logprobs.chosen)
    chosen.top.extend(entry(*each) for each in logprobs.top)
    return chosen


def _language(code: str, field: str) -> str | None:
    if not code:
        return None
    from babel import Locale

    if len(code) != 2 or not (name := Locale("en").languages.get(code.lower())):
        raise InputError(f"{field} is {quoted(code)}, which is not an ISO 639-1 code such as 'en'.")
    return str(name)
