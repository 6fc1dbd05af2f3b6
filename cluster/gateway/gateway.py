"""The one path that every request takes, whichever protocol it came by."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from functools import partial

from shardline.cluster.config import ClusterConfig
from shardline.cluster.fairness import Claim, FairSlots
from shardline.cluster.gateway.admission import Admission
from shardline.cluster.gateway.answer import Answer
from shardline.cluster.gateway.budget import Budget, Hold
from shardline.cluster.gateway.card import Card
from shardline.cluster.gateway.directory import Directory, Served
from shardline.cluster.gateway.errors import quoted
from shardline.cluster.gateway.intake import Intake
from shardline.cluster.gateway.pacer import ROUND, Pacer
from shardline.cluster.gateway.validation import check_messages, read_options, read_sampling, with_schema
from shardline.cluster.media.cache import MediaCache
from shardline.models.contract.prompt import Adapter, Item, Message
from shardline.models.errors import InputError
from shardline.protos import inference_pb2 as pb
from shardline.workers.requests import Request, Sampling

Deltas = AsyncGenerator[pb.GenerateResponse, None]

CLIP_TOKENS = 1024
"""Far more than anyone says in one clip, but an end to a model that repeats itself."""
TOKENIZERS = 4
"""The most prompts that are rendered and tokenized at once."""
SCHEMA_CHECKS = 2
TOKEN_BYTES = 40
"""What a prompt's token takes in a Python list."""


@dataclass(frozen=True)
class Admitted:
    """What a request works with, from its admission to its end."""

    served: Served
    card: Card
    adapter: Adapter | None
    claim: Claim
    hold: Hold


class Gateway:
    def __init__(self, directory: Directory, media: MediaCache, config: ClusterConfig, budget: Budget) -> None:
        self.directory, self.media, self.config = directory, media, config
        self.budget = budget
        self._admission = Admission(directory, config.limits)
        self._schema_checks = FairSlots(SCHEMA_CHECKS)
        self._tokenizers = FairSlots(TOKENIZERS)
        self._pacer = Pacer()

    async def generate(self, request: pb.GenerateRequest, tenant: bytes) -> Deltas:
        """Close the generator to cancel the request."""
        async with self._admit(request.model, Claim(tenant, request.priority)) as admitted:
            card, claim = admitted.card, admitted.claim
            check_messages(request.messages, card, self.config.limits)
            sampling = read_sampling(request.sampling, card, self.config.limits)
            sampling = await with_schema(sampling, request.sampling, card, partial(self._schema_checks.slot, claim))
            options = read_options(request.media_options, card)
            intake = Intake(self.media, self.config, card, options, claim, admitted.hold)
            messages = await intake.messages(request.messages)
            async with aclosing(self._answer(admitted, messages, sampling, request.sampling.stop)) as deltas:
                async for delta in deltas:
                    yield delta

    async def transcribe(self, request: pb.TranscribeRequest, tenant: bytes) -> pb.TranscribeResponse:
        async with self._admit(request.model, Claim(tenant, request.priority)) as admitted:
            card = admitted.card
            card.prompter.check_counts(["audio"])
            languages = (_language(getattr(request, field), field) for field in ("language", "target_language"))
            instruction = card.prompter.transcription(*languages)
            if request.sampling.json_schema:
                raise InputError("sampling.json_schema does not apply to a transcription.")
            asked = pb.Sampling(temperature=0, max_tokens=CLIP_TOKENS)
            asked.MergeFrom(request.sampling)
            sampling = read_sampling(asked, card, self.config.limits)
            intake = Intake(self.media, self.config, card, {}, admitted.claim, admitted.hold)
            clips = await intake.items(request.audio, "audio", "audio", in_clips=True)
            turns = [[Message("user", [instruction, clip])] for clip in clips]
            tasks = [asyncio.create_task(whole(self._answer(admitted, each, sampling, asked.stop))) for each in turns]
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

    @asynccontextmanager
    async def _admit(self, model: str, claim: Claim) -> AsyncIterator[Admitted]:
        self._pacer.check(claim.tenant)
        with self._admission.admit(model, claim.tenant) as served, Hold(self.budget, claim.tenant) as hold:
            adapter = served.spec.adapter(model)
            yield Admitted(served, await asyncio.shield(served.card), adapter, claim, hold)

    async def _answer(
        self, admitted: Admitted, messages: list[Message], sampling: Sampling, stops: Sequence[str]
    ) -> Deltas:
        card, claim = admitted.card, admitted.claim
        async with self._tokenizers.slot(claim):
            prompt = await asyncio.to_thread(card.prompter.prompt, messages)
        prompt.adapter = admitted.adapter
        admitted.hold.add(len(prompt.token_ids) * TOKEN_BYTES)
        request = Request(0, prompt, sampling, tenant=claim.tenant, priority=claim.priority)
        answer = Answer(card, stops, len(prompt.token_ids))
        entries_per_token = 1 if sampling.logprobs is None else 2 + sampling.logprobs
        most_tokens = ROUND // entries_per_token
        self._admission.spend(claim.tenant, len(prompt.token_ids))
        async with aclosing(admitted.served.route.stream(request, _affinity(messages))) as stream:
            async for arrived in stream:
                self._admission.spend(claim.tenant, len(arrived))
                for start in range(0, len(arrived), most_tokens):
                    outputs = arrived[start : start + most_tokens]
                    await self._pacer.turn(claim.tenant, len(outputs) * entries_per_token)
                    delta = answer.delta(outputs)
                    yield delta
                    if delta.finish_reason:
                        return


async def whole(deltas: Deltas) -> pb.GenerateResponse:
    answer, texts = pb.GenerateResponse(), []
    async with aclosing(deltas):
        async for delta in deltas:
            answer.MergeFrom(delta)
            texts.append(delta.text)
    answer.text = "".join(texts)
    return answer


def _affinity(messages: list[Message]) -> int:
    """The same for every turn of a conversation, and for every question about one image."""
    opening = next((message for message in messages if message.role == "user"), messages[0])
    return hash(next((part.digest for part in opening.parts if isinstance(part, Item)), None) or tuple(opening.parts))


def _language(code: str, field: str) -> str | None:
    if not code:
        return None
    from babel import Locale

    if len(code) != 2 or not (name := Locale("en").languages.get(code.lower())):
        raise InputError(f"{field} is {quoted(code)}, which is not an ISO 639-1 code such as 'en'.")
    return str(name)
