"""Builds a request from Python values."""

import io
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL.ExifTags import Base as Tag
from PIL.Image import Image

from shardline.models.errors import InputError
from shardline.protos import inference_pb2 as pb

File = bytes | str | os.PathLike[str] | Image | pb.Media
"""A file's content, its path on this machine, a URL for the server to read, a Pillow image, or `media` of one."""
Files = File | Sequence[File]
Conversation = str | Sequence[Mapping[str, Any]]
"""One user turn, or messages such as {"role": "user", "content": [{"image": "cat.jpg"}, "What is this?"]}."""


def compose(
    prompt: Conversation,
    *,
    model: str = "",
    images: Files = (),
    audio: Files = (),
    videos: Files = (),
    priority: int | None = None,
    **fields: Any,
) -> pb.GenerateRequest:
    """The files lead the last message. `fields` are those of `Sampling` and `MediaOptions`; None leaves one unset."""
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not all(isinstance(turn, Mapping) and turn.keys() >= {"role", "content"} for turn in turns):
        raise InputError("A prompt is a string, or a list of messages that each have a role and content.")
    parts = [[_part(part) for part in _listed(turn["content"])] for turn in turns]
    attached = {"image": images, "audio": audio, "video": videos}
    if parts:
        parts[-1][:0] = [_part({kind: file}) for kind, files in attached.items() for file in _listed(files)]
    options = {name: fields.pop(name) for name in pb.MediaOptions.DESCRIPTOR.fields_by_name if name in fields}
    if isinstance(fields.get("json_schema"), Mapping):
        fields["json_schema"] = json.dumps(fields["json_schema"])
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    messages = [{"role": turn["role"], "parts": each} for turn, each in zip(turns, parts, strict=True)]
    try:
        return pb.GenerateRequest(
            model=model, messages=messages, sampling=fields, media_options=options, priority=priority
        )
    except ValueError as error:
        raise InputError(str(error)) from None


def media(file: File) -> pb.Media:
    if isinstance(file, pb.Media):
        return file
    if isinstance(file, Image):
        # TIFF holds every mode without loss, and is quick to write. A palette's transparency needs a channel there.
        image, buffer = file.convert("RGBA") if "transparency" in file.info else file, io.BytesIO()
        orientation = {Tag.Orientation: file.getexif().get(Tag.Orientation, 1)}
        image.save(buffer, "TIFF", compression="raw", tiffinfo=orientation, icc_profile=file.info.get("icc_profile"))
        return pb.Media(data=buffer.getvalue())
    if isinstance(file, str) and file.startswith(("data:", "http://", "https://")):
        return pb.Media(url=file)
    return pb.Media(data=file if isinstance(file, bytes) else Path(file).expanduser().read_bytes())


def _part(part: str | Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(part, str):
        return {"text": part}
    match [key for key in part if key != "type"] if isinstance(part, Mapping) else None:
        case ["text"]:
            return {"text": part["text"]}
        case ["image" | "audio" | "video" as kind]:
            return {kind: media(part[kind])}
    raise InputError('A part is a string, or a mapping such as {"image": FILE} with text, image, audio or video.')


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [] if value is None else [value]
