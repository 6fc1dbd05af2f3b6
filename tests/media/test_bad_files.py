"""Files that are damaged, or that point outside themselves."""

import io
import os
import random
import struct
import subprocess
import sys

import av
import numpy as np
import pytest

from shardline.cluster.media.audio import decode_audio
from shardline.cluster.media.image import decode_image
from shardline.cluster.media.limits import MediaLimits
from shardline.cluster.media.video import decode_video
from shardline.models.errors import InputError
from tests.support import media_files as files

LIMITS = MediaLimits(pixels=10**6, frame_pixels=10**6, audio_seconds=10, video_seconds=60)
DECODERS = {
    "image": lambda data: np.array(decode_image(data, LIMITS)),
    "audio": lambda data: decode_audio(data, 16000, LIMITS).samples,
    "video": lambda data: decode_video(data, lambda timeline: [0, timeline.frame_count - 1], LIMITS).frames,
}
WRITERS = {
    "image": lambda kind: files.image_file(format=kind),
    "audio": lambda kind: files.audio_file(files.tone(0.3), kind=kind),
    "video": lambda kind: files.video_file(files.numbered_frames(8), kind=kind),
}
KINDS = {"image": files.IMAGE_FORMATS, "audio": files.AUDIO_FORMATS, "video": files.VIDEO_FORMATS}
ROUNDS = 40


def spoiled(data, generator):
    data = bytearray(data)
    if generator.random() < 0.25:
        return bytes(data[: generator.randrange(len(data))])
    for _ in range(generator.randint(1, 4)):
        # Headers lie at one end or the other.
        offset = generator.randrange(min(len(data), generator.choice([100, 1000, len(data)])))
        data[generator.choice([offset, -1 - offset])] = generator.choice([0, 255, generator.randrange(256)])
    return bytes(data)


@pytest.mark.parametrize(("modality", "kind"), [(modality, kind) for modality in KINDS for kind in KINDS[modality]])
def test_a_spoiled_file_gives_a_result_or_an_input_error(modality, kind):
    decode, clean, generator = DECODERS[modality], WRITERS[modality](kind), random.Random(kind)
    before = decode(clean)
    for _ in range(ROUNDS):
        try:
            result = decode(spoiled(clean, generator))
        except InputError:
            continue
        assert result.size
        assert np.isfinite(result).all()
        assert (result.dtype, result.ndim) == (before.dtype, before.ndim)
    np.testing.assert_array_equal(decode(clean), before)


@pytest.mark.parametrize("modality", DECODERS)
@pytest.mark.parametrize(("data", "cause"), [(b"", "empty"), (b"my secret " * 50, "not a readable")])
def test_bytes_that_are_not_media(modality, data, cause):
    with pytest.raises(InputError, match=f"^The {modality} is {cause}") as refusal:
        DECODERS[modality](data)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(("modality", "kind"), [("audio", "m4a"), ("video", "mp4")])
@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile {name}\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nfile:{path}\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_playlist_is_not_followed(modality, kind, playlist, tmp_path, monkeypatch):
    path = tmp_path / f"private.{kind}"
    path.write_bytes(WRITERS[modality](kind))
    monkeypatch.chdir(tmp_path)
    data = playlist.format(name=path.name, path=path).encode()
    with av.open(io.BytesIO(data), format="concat" if data.startswith(b"ff") else "hls") as unguarded:
        assert next(unguarded.decode())
    with pytest.raises(InputError, match="not a readable"):
        DECODERS[modality](data)


def reference_movie(movie, name):
    """The movie's header alone, with a QuickTime alias that says its frames are in a file beside it."""
    path = f"disk:{name}".encode().ljust(32, b"\0")
    volume, levels = b"\4disk".ljust(28, b"\0"), struct.pack(">HH", 1, 1)
    alias = bytes(14) + volume + bytes(12 + 64 + 16) + levels + bytes(16) + struct.pack(">HH", 2, 32) + path
    alias += b"\xff\xff\0\0"
    header = bytearray(movie[movie.rindex(b"moov") - 4 :])
    entry = header.index(b"dref") + 12
    header[entry : entry + 12] = struct.pack(">I", 8 + len(alias)) + b"alis" + alias
    for box in (b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref"):
        start = header.index(box) - 4
        struct.pack_into(">I", header, start, struct.unpack_from(">I", header, start)[0] + len(alias) - 4)
    return bytes(header)


def test_a_movies_data_reference_is_not_followed(tmp_path, monkeypatch):
    movie = files.video_file(files.numbered_frames(8))
    (tmp_path / "private.mp4").write_bytes(movie)
    monkeypatch.chdir(tmp_path)
    data = reference_movie(movie, "/private.mp4")
    with av.open(io.BytesIO(data), container_options={"enable_drefs": "1"}) as unguarded:
        assert len(list(unguarded.decode())) == 8
    with pytest.raises(InputError, match="no whole frame"):
        DECODERS["video"](data)


def test_images_and_urls_need_neither_ffmpeg_nor_torch():
    script = "import sys, shardline.cluster.media.image, shardline.cluster.media.urls; print(*sys.modules)"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    modules = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split()
    assert {"av", "torch", "transformers"}.isdisjoint(modules)
