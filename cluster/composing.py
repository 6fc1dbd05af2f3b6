"""Builds a request from Python values."""

import io
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL.Image import Image

from shardline.protos import inference_pb2 as pb

ORIENTATION = 0x0112

File = bytes | str | os.PathLike[str] | Image
"""A file's content, its path on this machine, a URL for the server to read, or a Pillow image."""
Files = File | Sequence[File]
Conversation = str | Sequence[Mapping[str, Any]]
"""One user turn, or messages such as {"role": "user", "content": [{"image": "cat.jpg"}, "What is this?"]}."""


def compose(
    prompt: Conversation, *, model: str = "", images: Files = (), audio: Files = (), videos: Files = (), **fields: Any
) -> pb.GenerateRequest:
    """The files lead the last message. `fields` are those of `Sampling` and `MediaOptions`; None leaves one unset."""
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    parts = [[_part(part) for part in _listed(turn["content"])] for turn in turns]
    attached = {"image": images, "audio": audio, "video": videos}
    if parts:
        parts[-1][:0] = [_part({kind: file}) for kind, files in attached.items() for file in _listed(files)]
    options = {name: fields.pop(name) for name in pb.MediaOptions.DESCRIPTOR.fields_by_name if name in fields}
    if isinstance(fields.get("json_schema"), Mapping):
        fields["json_schema"] = json.dumps(fields["json_schema"])
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    return pb.GenerateRequest(
        model=model,
        messages=[pb.Message(role=turn["role"], parts=each) for turn, each in zip(turns, parts, strict=True)],
        sampling=pb.Sampling(**fields),
        media_options=pb.MediaOptions(**options),
    )


def media(file: File) -> pb.Media:
    if isinstance(file, Image):
        # TIFF holds every mode without loss, and is quick to write. A palette's transparency needs a channel there.
        image, buffer = file.convert("RGBA") if "transparency" in file.info else file, io.BytesIO()
        orientation = {ORIENTATION: file.getexif().get(ORIENTATION, 1)}
        image.save(buffer, "TIFF", compression="raw", tiffinfo=orientation, icc_profile=file.info.get("icc_profile"))
        return pb.Media(data=buffer.getvalue())
    if isinstance(file, str) and file.startswith(("data:", "http://", "https://")):
        return pb.Media(url=file)
    return pb.Media(data=file if isinstance(file, bytes) else Path(file).expanduser().read_bytes())


def _part(part: str | Mapping[str, Any]) -> pb.Part:
    if isinstance(part, str):
        return pb.Part(text=part)
    fields: dict[str, Any] = {
        kind: value if kind == "text" else media(value) for kind, value in part.items() if kind != "type"
    }
    return pb.Part(**fields)


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [] if value is None else [value]
