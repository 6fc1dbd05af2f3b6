"""An audio file becomes mono samples at a model's rate."""

import itertools
from collections.abc import Iterable, Iterator

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from shardline.cluster.media.containers import Kind, in_seconds, stated_seconds
from shardline.cluster.media.limits import MediaLimits
from shardline.models.contract.prompter import Sound
from shardline.models.errors import InputError

AUDIO = Kind(
    noun="audio",
    formats="WAV, FLAC, MP3, Ogg, M4A, MP4, MOV, WebM or MKV",
    demuxers="wav,flac,mp3,ogg,mov,matroska",
    codecs=("pcm_", "adpcm_ima_wav", "adpcm_ms", "flac", "alac", "mp3", "aac", "vorbis", "opus", "ac3", "eac3"),
)
LOWEST_RATE, HIGHEST_RATE = 1_000, 384_000
PADDING_SECONDS = 0.25
"""How far an encoder's delay and padding can move a file's length."""
UNKNOWN_WAV_SIZE = 0x7FFF0000
"""A program that streams a WAV file cannot know its size, and writes at least this."""
LOUDEST = 2.0
"""Lossy codecs overshoot 1 a little. Floats beyond this were written to another scale."""


def decode_audio(data: bytes, sample_rate: int, limits: MediaLimits) -> Sound:
    check_header(data, limits)
    parts = [np.zeros(0, np.float32)]
    with AUDIO.opened(data) as container:
        # Joined recordings can change format midway, and a resampler takes only one.
        for _, frames in itertools.groupby(decoded(container, limits), format_of):
            mono = map(averaged, converted(frames, av.AudioResampler("flt")))
            parts += map(samples_of, converted(mono, av.AudioResampler("flt", "mono", sample_rate)))
        samples = np.concatenate(parts)
    if not len(samples):
        raise InputError("The audio has no samples.")
    peak = np.maximum(samples.max(), -samples.min())
    if not np.isfinite(peak):
        raise InputError("The audio has samples that are not finite numbers.")
    return Sound(samples / peak if peak > LOUDEST else samples)


def check_header(data: bytes, limits: MediaLimits) -> None:
    """Refuse a file that is too long or cut short, without decoding any of it."""
    most = limits.audio_seconds + PADDING_SECONDS
    with AUDIO.opened(data) as container:
        stream = AUDIO.track(container.streams.audio)
        stated = stated_seconds(container, stream)
        # FFmpeg may have guessed an MP3's length from its first frames.
        guessed = container.format.name == "mp3"
        if stated > most and not guessed:
            raise AUDIO.too_long(limits.audio_seconds)
        held, end, tick = 0.0, 0.0, in_seconds(1, stream)
        for packet in container.demux(stream):
            held += (packet.duration or 0) * tick
            end = max(end, ((packet.pts or 0) + (packet.duration or 0)) * tick)
            if held > most:
                raise AUDIO.too_long(limits.audio_seconds)
        # Without a length of its own, a track may well end before the others do.
        promised = not guessed and (stream.duration or len(container.streams) == 1)
        if (promised and end < stated - PADDING_SECONDS) or is_cut_wav(data):
            raise AUDIO.damaged()


def is_cut_wav(data: bytes) -> bool:
    """FFmpeg takes such a file for a shorter one. Some writers miscount by the size of the header."""
    return data.startswith(b"RIFF") and len(data) + 64 < int.from_bytes(data[4:8], "little") < UNKNOWN_WAV_SIZE


def decoded(container: InputContainer, limits: MediaLimits) -> Iterator[av.AudioFrame]:
    stream = AUDIO.track(container.streams.audio)
    seconds, packets, unreadable = 0.0, 0, 0
    for packet in container.demux(stream):
        packets += 1
        try:
            frames = stream.decode(packet)
        except av.InvalidDataError:
            unreadable += 1
            continue
        for frame in frames:
            if not LOWEST_RATE <= frame.sample_rate <= HIGHEST_RATE:
                raise InputError(f"The audio's sample rate is not between {LOWEST_RATE:,} and {HIGHEST_RATE:,} Hz.")
            seconds += frame.samples / frame.sample_rate
            if seconds > limits.audio_seconds + PADDING_SECONDS:
                raise AUDIO.too_long(limits.audio_seconds)
            frame.pts = None
            yield frame
    # Tags at the end of an MP3, or between two that were joined, arrive as packets.
    if unreadable > (2 + packets // 100 if container.format.name == "mp3" else 0):
        raise AUDIO.damaged()


def format_of(frame: av.AudioFrame) -> tuple[str, str, int]:
    return frame.format.name, frame.layout.name, frame.sample_rate


def converted(frames: Iterable[av.AudioFrame], resampler: av.AudioResampler) -> Iterator[av.AudioFrame]:
    for frame in itertools.chain(frames, [None]):
        yield from resampler.resample(frame)


def averaged(frame: av.AudioFrame) -> av.AudioFrame:
    """FFmpeg's own mix weights the channels unequally, and makes stereo louder than its mono twin."""
    channels = samples_of(frame).reshape(frame.samples, -1)
    with np.errstate(all="ignore"):
        mean = channels.mean(1)
    mono = av.AudioFrame.from_ndarray(mean[None], format="flt", layout="mono")
    mono.sample_rate = frame.sample_rate
    return mono


def samples_of(frame: av.AudioFrame) -> NDArray[np.float32]:
    return np.array(frame.to_ndarray()[0], np.float32)
