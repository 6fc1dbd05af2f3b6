"""Sample images, sounds and videos, written in memory."""

import base64
import io
import os
import sys
from fractions import Fraction

import av
import numpy as np
import pillow_heif
from PIL import Image

pillow_heif.register_heif_opener()

IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
AUDIO_FORMATS = {
    "wav": ("wav", "pcm_s16le"),
    "flac": ("flac", "flac"),
    "mp3": ("mp3", "libmp3lame"),
    "ogg": ("ogg", "libopus"),
    "m4a": ("ipod", "aac"),
    "webm": ("webm", "libopus"),
}
VIDEO_FORMATS = {
    "mp4": ("mp4", "libx264"),
    "mov": ("mov", "libx265"),
    "webm": ("webm", "libvpx-vp9"),
    "mkv": ("matroska", "libx264"),
}
ENCODER_OPTIONS = {
    "libx264": {"crf": "10"},
    # With B-frames, x265 gives a very short video no valid timestamps.
    "libx265": {"crf": "10", "x265-params": "log-level=none:pools=none:bframes=0"},
    "libvpx-vp9": {"crf": "10", "b": "0", "cpu-used": "8"},
}


def data_url(data, media_type="application/octet-stream"):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def picture(width=64, height=48):
    """Four quarters in different colours, so that every turn and mirror shows."""
    quarters = np.array([[[200, 60, 60], [60, 180, 80]], [[70, 90, 200], [190, 180, 70]]], np.uint8)
    return Image.fromarray(quarters).resize((width, height), Image.Resampling.NEAREST)


def image_file(image=None, format="PNG", **options):
    file = io.BytesIO()
    quality = {"quality": 95} if format in ("JPEG", "MPO", "WEBP", "AVIF", "HEIF") else {}
    (picture() if image is None else image).save(file, format, **quality | options)
    return file.getvalue()


def tone(seconds=1.0, rate=16000, pitch=440):
    return (0.5 * np.sin(2 * np.pi * pitch * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def audio_file(samples, rate=16000, kind="wav", *, codec=None, layout=None, muxer_options=None):
    """`samples` is [time] or [time, channels]."""
    muxer, usual_codec = AUDIO_FORMATS[kind]
    layout = layout or ("mono" if samples.ndim == 1 else "stereo")
    file = io.BytesIO()
    with av.open(file, "w", muxer, container_options=muxer_options) as container:
        stream = container.add_stream(codec or usual_codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples.astype(np.float32).reshape(1, -1), "flt", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()


def numbered_frames(count, width=64, height=48):
    """Frames that each show their own number, in eight black or white bars."""
    bits = np.unpackbits(np.arange(count).astype(np.uint8)[:, None], axis=1) * 255
    return np.broadcast_to(bits.repeat(width // 8, 1)[:, None, :, None], (count, height, width, 3))


def frame_numbers(frames):
    bar = frames.shape[2] // 8
    return np.packbits(frames[:, frames.shape[1] // 2, bar // 2 :: bar, 1] > 127, axis=1)[:, 0].tolist()


def video_file(
    frames, rate=10, kind="mp4", *, codec=None, milliseconds=None, options=None, muxer_options=None, **settings
):
    """`frames` are RGB or RGBA. `milliseconds` gives each its own time, and `settings` are the encoder's attributes."""
    muxer, usual_codec = VIDEO_FORMATS[kind]
    codec = codec or usual_codec
    file = io.BytesIO()
    with av.open(file, "w", muxer, container_options=muxer_options) as container:
        stream = container.add_stream(codec, rate, ENCODER_OPTIONS.get(codec, {}) | (options or {}))
        encoder = stream.codec_context
        encoder.height, encoder.width, channels = np.shape(frames[0])
        encoder.time_base = Fraction(1, 1000) if milliseconds else 1 / Fraction(rate)
        for name, value in ({"pix_fmt": "yuv420p", "thread_count": 1} | settings).items():
            setattr(encoder, name, value)
        # The scaler numbers matrices in its own way, which agrees with the encoder's for BT.709 and BT.2020.
        matrix = encoder.colorspace if encoder.colorspace in (1, 9) else "ITU601"
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgba" if channels == 4 else "rgb24")
            frame = frame.reformat(
                format=encoder.pix_fmt, dst_colorspace=matrix, dst_color_range=encoder.color_range or "MPEG"
            )
            frame.pts = milliseconds[index] if milliseconds else index
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    if codec == "libsvtav1" and sys.platform == "linux":
        # Run as root, this encoder leaves its caller at real-time priority, which starves every other process.
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    return file.getvalue()


def with_display_matrix(mp4, a, b, c, d):
    """The file as a phone writes it when held another way: (x, y) is shown at (ax + cy, bx + dy)."""
    start = mp4.rindex(b"tkhd") + 44
    matrix = np.array([a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30], ">i4")
    return mp4[:start] + matrix.tobytes() + mp4[start + matrix.nbytes :]
