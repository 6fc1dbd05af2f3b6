"""A video file becomes the frames that a family chooses, as a player shows them.

A first pass lists the packets without decoding them, so the timeline is that of the frames that exist. A second decodes
only from each chosen frame's keyframe up to that frame.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import cast

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray
from PIL import Image

from shardline.cluster.media.colour import on_white, tone_mapped
from shardline.cluster.media.containers import Kind, in_seconds, stated_seconds
from shardline.cluster.media.limits import MediaLimits
from shardline.models.contract.prompter import Timeline, Video
from shardline.models.errors import InputError

VIDEO = Kind(
    noun="video",
    formats="MP4, MOV, WebM or MKV",
    demuxers="mov,matroska",
    codecs=("h264", "hevc", "vp8", "vp9", "av1", "mpeg4", "mpeg2video", "prores", "mjpeg", "ffv1"),
)
STILL_BRANDS = ("heic", "heix", "mif1", "avif")
"""HEIC and AVIF pictures are MP4 files to FFmpeg, which would show one tile of them."""
ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
FINEST_RATE = 60
"""The most steps a second on the timeline of a variable-rate video, unless it averages more frames than that."""
DECODER_THREADS = 4

Pixels = NDArray[np.uint8]


@dataclass
class Listing:
    """A video's frames, with times in the track's own ticks."""

    packets: dict[int, int]
    """The number of the packet that holds the frame of each time."""
    keys: list[tuple[int, int]]
    """Each keyframe's time and packet number, by time."""
    timeline: Timeline
    times: NDArray[np.int64]
    """The time of the frame that is on screen at each step of the timeline."""

    def packets_for(self, times: Iterable[int]) -> set[int]:
        # Looking the keyframe up by time finds the earlier one for a frame that is stored after a keyframe it precedes.
        ends: dict[int, int] = {}
        for time in times:
            _, start = self.keys[bisect.bisect(self.keys, (time, math.inf)) - 1]
            ends[start] = max(ends.get(start, start), self.packets[time])
        return {number for start, end in ends.items() for number in range(start, end + 1)}


def decode_video(data: bytes, choose: Callable[[Timeline], list[int]], limits: MediaLimits) -> Video:
    with VIDEO.opened(data) as container:
        listing = listed(container, limits)
    indices = choose(listing.timeline)
    if len(indices) > limits.frames:
        raise InputError(f"The request takes {len(indices)} frames of the video, but the limit is {limits.frames}.")
    times = listing.times[indices].tolist()
    try:
        frames = frames_at(data, times, listing.packets_for(times), limits)
    except InputError:
        # Some streams mark keyframes that cannot be decoded by themselves.
        frames = frames_at(data, times, None, limits)
    return Video(frames, indices, listing.timeline)


def listed(container: InputContainer, limits: MediaLimits) -> Listing:
    if container.metadata.get("major_brand") in STILL_BRANDS:
        raise InputError("The video is a still picture, so send it as an image.")
    stream = VIDEO.track(container.streams.video)
    check_pixels(stream.codec_context.width, stream.codec_context.height, limits)
    if stated_seconds(container, stream) > limits.video_seconds:
        raise VIDEO.too_long(limits.video_seconds)
    most_ticks = int(limits.video_seconds / in_seconds(1, stream))
    packets: dict[int, int] = {}
    keys: list[tuple[int, int]] = []
    last = (-math.inf, 0)
    for number, packet in enumerate(container.demux(stream)):
        if number > limits.stored_frames:
            raise InputError(f"The video has more than the limit of {limits.stored_frames:,} frames.")
        if (time := packet.pts) is None or not packet.size or packet.is_corrupt:
            continue
        if packet.is_keyframe:
            keys.append((time, number))
        # Frames before the first keyframe cannot be decoded, and those that an edit trimmed away are not shown.
        if keys and time >= keys[0][0] and not packet.is_discard:
            packets[time] = number
            last = max(last, (time, packet.duration or 0))
            if time - next(iter(packets)) > most_ticks:
                raise VIDEO.too_long(limits.video_seconds)
    if not packets:
        raise InputError("The video has no whole frame.")
    return Listing(packets, sorted(keys), *evenly(np.array(sorted(packets)), last[1], stream, limits))


def evenly(
    times: NDArray[np.int64], last_ticks: int, stream: av.VideoStream, limits: MediaLimits
) -> tuple[Timeline, NDArray[np.int64]]:
    """A timeline of even steps, and the frame at each. At a constant rate the steps are the frames."""
    count, tick = len(times), in_seconds(1, stream)
    starts, last = (times - times[0]) * tick, last_ticks * tick
    stated = float(stream.average_rate or 0)
    if count == 1:
        return Timeline(1, stated or 1 / (last or 1)), times
    step = starts[-1] / (count - 1)
    if np.abs(starts - step * np.arange(count)).max() < step / 2 and last < 2 * step:
        # Matroska rounds times to milliseconds, so a stated rate that fits them is the more exact.
        fits = stated and abs((count - 1) / stated - starts[-1]) <= tick
        return Timeline(count, stated if fits else float(1 / step)), times
    usual = float(np.median(np.diff(starts)))
    seconds = min(starts[-1] + (last or usual), limits.video_seconds)
    steps = max(count, round(seconds * min(1 / usual, FINEST_RATE)))
    middles = (np.arange(steps) + 0.5) * seconds / steps
    return Timeline(steps, float(steps / seconds)), times[np.searchsorted(starts, middles, "right") - 1]


def frames_at(data: bytes, times: list[int], packets: set[int] | None, limits: MediaLimits) -> Pixels:
    """Decode only `packets`, which must give every frame. With None decode all, and let a neighbour stand in."""
    with VIDEO.opened(data) as container:
        stream = VIDEO.track(container.streams.video)
        decoder = decoder_for(stream, limits)
        shown = on_screen(decoded(container.demux(stream), decoder, packets, set(times)), times, limits)
        first = next(shown)
        screen = Screen(
            first, float(stream.sample_aspect_ratio or decoder.sample_aspect_ratio or 1), len(times), limits
        )
        for index, frame in enumerate(itertools.chain([first], shown)):
            if packets is not None and frame.pts != times[index]:
                raise VIDEO.damaged()
            screen.draw(index, frame)
        return screen.frames


def decoder_for(stream: av.VideoStream, limits: MediaLimits) -> av.VideoCodecContext:
    decoder = stream.codec_context
    # FFmpeg's own VP8 and VP9 decoders ignore the alpha plane.
    if decoder.name in ALPHA_DECODERS and "alpha_mode" in map(str.lower, stream.metadata):
        decoder = cast(av.VideoCodecContext, av.CodecContext.create(ALPHA_DECODERS[decoder.name], "r"))
    # FFmpeg counts the padding of its rows as pixels, so its limit is the looser of the two.
    decoder.options = {"max_pixels": str(limits.frame_pixels + 2**20)}
    decoder.thread_type, decoder.thread_count = "AUTO", DECODER_THREADS
    return decoder


def decoded(
    packets: "Iterable[av.Packet[av.VideoStream]]",
    decoder: av.VideoCodecContext,
    needed: set[int] | None,
    times: set[int],
) -> Iterator[av.VideoFrame]:
    whole = ((number, packet) for number, packet in enumerate(packets) if packet.size and not packet.is_corrupt)
    for wanted, run in itertools.groupby(whole, lambda numbered: needed is None or numbered[0] in needed):
        if not wanted:
            continue
        for _, packet in run:
            # H.264 alone marks exactly which frames no other depends on.
            if needed is not None and decoder.name == "h264":
                decoder.skip_frame = "DEFAULT" if packet.pts in times else "NONREF"
            yield from decoder.decode(packet)
        yield from decoder.decode(None)
        decoder.flush_buffers()


def on_screen(frames: Iterable[av.VideoFrame], times: list[int], limits: MediaLimits) -> Iterator[av.VideoFrame]:
    """For each of the ascending `times`, the last frame to have appeared by then, or else the first."""
    shown, index = None, 0
    for frame in frames:
        check_pixels(frame.width, frame.height, limits)
        while frame.pts is not None and times[index] <= frame.pts:
            yield shown if shown is not None and times[index] < frame.pts else frame
            if (index := index + 1) == len(times):
                return
        shown = frame
    if shown is None:
        raise VIDEO.damaged()
    yield from itertools.repeat(shown, len(times) - index)


def check_pixels(width: int, height: int, limits: MediaLimits) -> None:
    if width * height > limits.frame_pixels:
        raise InputError(f"The video's frames have more than the limit of {limits.frame_pixels:,} pixels.")


class Screen:
    """Holds the kept frames, upright and in square pixels. Its size is the first frame's, shrunk to fit the limit."""

    def __init__(self, first: av.VideoFrame, pixel_aspect: float, count: int, limits: MediaLimits) -> None:
        width = first.width * (pixel_aspect if 1 / 4 <= pixel_aspect <= 4 else 1)
        most_pixels = min(limits.frames_bytes // (3 * count), limits.frame_pixels)
        scale = min(1, math.sqrt(most_pixels / (width * first.height)))
        self.height = max(1, int(first.height * scale))
        self.width = max(1, min(round(width * scale), most_pixels // self.height))
        self.reformatter = VideoReformatter()
        # The display matrix sends (x, y) to (ax + cy, bx + dy), so it holds mirrors as well as turns.
        matrix = first.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = (1, 0, 0, 0, 1) if matrix is None else np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        sideways = abs(b) > abs(a)
        across, down = (c, b) if sideways else (a, d)
        shape = (self.width, self.height) if sideways else (self.height, self.width)
        self.frames = np.empty((count, *shape, 3), np.uint8)
        unmirrored = self.frames[:, :: -1 if down < 0 else 1, :: -1 if across < 0 else 1]
        self.as_stored = unmirrored.swapaxes(1, 2) if sideways else unmirrored

    def draw(self, index: int, frame: av.VideoFrame) -> None:
        clear = any(component.is_alpha for component in frame.format.components)
        converted = self.reformatter.reformat(frame, self.width, self.height, "rgba" if clear else "rgb24")
        image = Image.fromarray(converted.to_ndarray())
        opaque = tone_mapped(image.convert("RGB") if clear else image, frame.color_trc)
        self.as_stored[index] = np.asarray(on_white(opaque, image.getchannel("A") if clear else None))
