"""Opening audio and video files with FFmpeg, which left to itself reads hundreds of formats, and other files too."""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import av
from av.container import InputContainer
from av.stream import Disposition, Stream

from shardline.models.errors import InputError

AnyStream = TypeVar("AnyStream", bound=Stream)


@dataclass(frozen=True)
class Kind:
    """What is read as audio, or as video."""

    noun: str
    formats: str
    """As people name them."""
    demuxers: str
    codecs: tuple[str, ...]
    """Codec names, or with a closing underscore the start of a group of them."""

    @contextmanager
    def opened(self, data: bytes) -> Iterator[InputContainer]:
        """Whatever goes wrong inside the block becomes an InputError."""
        if not data:
            raise InputError(f"The {self.noun} is empty.")
        # With no protocol a file can refer to nothing outside itself. With no codec, opening decodes nothing.
        allowed = {"format_whitelist": self.demuxers, "protocol_whitelist": "none", "codec_whitelist": "none"}
        try:
            container = av.open(io.BytesIO(data), "r", container_options=allowed, metadata_errors="ignore")
        except Exception as error:
            raise InputError(f"The {self.noun} is not a readable {self.formats} file.") from error
        try:
            with container:
                yield container
        except InputError:
            raise
        except MemoryError:
            raise InputError(f"The {self.noun} needs more memory to decode than this server allows.") from None
        except Exception as error:  # PyAV adds built-in types to FFmpeg's own when a header makes no sense.
            raise self.damaged() from error

    def track(self, streams: Iterable[AnyStream]) -> AnyStream:
        """The track that a player would play. Cover art is not one."""
        tracks = [stream for stream in streams if not stream.disposition & Disposition.attached_pic]
        if not tracks:
            raise InputError(f"The file has no {self.noun} track.")
        if not (readable := [stream for stream in tracks if self.reads(stream)]):
            raise InputError(f"The {self.noun} uses a codec that this server does not read.")
        return max(readable, key=lambda stream: bool(stream.disposition & Disposition.default))

    def reads(self, stream: Stream) -> bool:
        name = stream.codec_context.codec.canonical_name if stream.codec_context else ""
        return name in self.codecs or name.partition("_")[0] + "_" in self.codecs

    def too_long(self, most_seconds: float) -> InputError:
        return InputError(f"The {self.noun} is longer than the limit of {most_seconds:g} seconds.")

    def damaged(self) -> InputError:
        return InputError(f"The {self.noun} is truncated or damaged.")


def in_seconds(ticks: int | None, stream: Stream) -> float:
    return float(ticks * stream.time_base) if ticks and stream.time_base else 0


def stated_seconds(container: InputContainer, stream: Stream) -> float:
    """A track's length by the header, or else the whole file's. Zero if the header has neither."""
    if stream.duration:
        return in_seconds(stream.duration, stream)
    # Matroska's duration is the time at which the file ends.
    return max((container.duration or 0) - max(container.start_time or 0, 0), 0) / av.time_base
