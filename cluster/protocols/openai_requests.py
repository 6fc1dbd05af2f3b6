"""OpenAI's requests, as the gateway's."""

import json
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, Field

from shardline.cluster.media.urls import embedded
from shardline.cluster.protocols.fields import Fields, Int32, Neutral, SamplingFields
from shardline.models.errors import InputError
from shardline.protos import inference_pb2 as pb


class Link(Fields):
    neutral: ClassVar[Neutral] = {"detail": ("auto", "high")}

    url: str


class Recording(Fields):
    ignored = frozenset({"format"})  # It is read from the content.

    data: str


class Part(Fields):
    type: Literal["text", "image_url", "audio_url", "video_url", "input_audio"]
    text: str | None = None
    image_url: Link | None = None
    audio_url: Link | None = None
    video_url: Link | None = None
    input_audio: Recording | None = None

    def translated(self, place: str) -> pb.Part:
        content = getattr(self, self.type)
        if content is None:
            raise InputError(f"{place} has the type {self.type}, but no field of that name.")
        if isinstance(content, str):
            return pb.Part(text=content)
        url = content.url if isinstance(content, Link) else f"data:;base64,{content.data}"
        try:
            # The body's limit has bounded it already.
            media = pb.Media(data=embedded(url, len(url))) if url.startswith("data:") else pb.Media(url=url)
        except InputError as error:
            raise InputError(f"{place}.{self.type}: {error}") from None
        by_modality: dict[str, Any] = {self.type.removesuffix("_url").removeprefix("input_"): media}
        return pb.Part(**by_modality)


Objects = Annotated[list[dict[str, Any]], Field(fail_fast=True)]
"""Objects that are read and translated one at a time, since thousands of models at once take kilobytes each."""


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Message(Fields):
    neutral: ClassVar[Neutral] = {"tool_calls": ([],), "annotations": ([],), "name": ("",)}

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[Objects, BeforeValidator(_as_parts)]

    def translated(self, place: str) -> pb.Message:
        message = pb.Message(role="system" if self.role == "developer" else self.role)
        for index, part in enumerate(self.content):
            part_place = f"{place}.content[{index}]"
            message.parts.append(Part.read(part, within=part_place).translated(part_place))
        return message


class NamedSchema(Fields):
    ignored = frozenset({"name", "description", "strict"})

    content: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def translated(self) -> str:
        if self.type != "json_schema":
            return json.dumps({"type": "object"}) if self.type == "json_object" else ""
        if not self.json_schema:
            raise InputError("response_format has the type json_schema, but no field of that name.")
        return json.dumps(self.json_schema.content)


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class MediaOptions(Fields):
    frame_rate: float | None = None
    max_frames: Int32 | None = None
    max_pixels: Int32 | None = None
    tiling: bool | None = None


class Chat(SamplingFields):
    ignored = frozenset(
        {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "parallel_tool_calls"}
    )
    neutral: ClassVar[Neutral] = SamplingFields.neutral | {
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "modalities": (["text"],),
    }

    model: str = ""
    messages: Objects
    max_completion_tokens: Int32 | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    response_format: ResponseFormat | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    media_options: MediaOptions | None = None


def read_chat(body: bytes) -> tuple[pb.GenerateRequest, bool, bool]:
    """The request, whether to stream its answer, and whether a stream ends with the usage."""
    chat = Chat.read(body)
    if chat.top_logprobs and not chat.logprobs:
        raise InputError("top_logprobs needs logprobs to be true.")
    request = pb.GenerateRequest(
        model=chat.model,
        priority=chat.priority,
        sampling=chat.sampling(
            max_tokens=chat.max_completion_tokens,
            logprobs=(chat.top_logprobs or 0) if chat.logprobs else None,
            json_schema=chat.response_format and chat.response_format.translated(),
        ),
        media_options=chat.media_options.model_dump(exclude_none=True) if chat.media_options else None,
    )
    for index, message in enumerate(chat.messages):
        place = f"messages[{index}]"
        request.messages.append(Message.read(message, within=place).translated(place))
    return request, bool(chat.stream), bool(chat.stream_options and chat.stream_options.include_usage)


class Speech(SamplingFields):
    """The form of a transcription or a translation, less its file."""

    neutral: ClassVar[Neutral] = SamplingFields.neutral | {"prompt": ("",), "stream": ("false", "False")}

    model: str = ""
    language: str = ""
    response_format: Literal["json", "text"] = "json"
