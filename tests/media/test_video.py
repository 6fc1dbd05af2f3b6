import io
import struct
from fractions import Fraction

import av
import numpy as np
import pytest

from shardline.cluster.media import video
from shardline.cluster.media.limits import MediaLimits
from shardline.cluster.media.video import decode_video
from shardline.models.contract.prompter import Timeline
from shardline.models.errors import InputError
from tests.support.media_files import (
    VIDEO_FORMATS,
    audio_file,
    frame_numbers,
    image_file,
    numbered_frames,
    picture,
    tone,
    video_file,
    with_display_matrix,
)

UPRIGHT = np.array(picture())
LIVE = {"live": "1"}


def watched(data, indices=None, **limits):
    return decode_video(data, lambda timeline: indices or list(range(timeline.frame_count)), MediaLimits(**limits))


def assert_shows(data, twin, within=4):
    (frame,) = watched(data).frames
    assert frame.shape == twin.shape
    assert np.abs(frame.astype(int) - twin).mean() < within


def remuxed(data, muxer, edit, **options):
    """A copy with the packets that `edit` returns."""
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", muxer, container_options=options) as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in edit([packet for packet in source.demux() if packet.size]):
            packet.stream = stream
            target.mux(packet)
    return file.getvalue()


@pytest.fixture
def decoded_times(monkeypatch):
    """The time of every frame that the decoder gives out."""
    times, decoded = [], video.decoded

    def counted(*arguments):
        for frame in decoded(*arguments):
            times.append(frame.pts)
            yield frame

    monkeypatch.setattr(video, "decoded", counted)
    return times


@pytest.mark.parametrize("kind", VIDEO_FORMATS)
@pytest.mark.parametrize("rate", [30, Fraction(30000, 1001)])
def test_every_format_gives_its_frames_and_rate(kind, rate):
    result = watched(video_file(numbered_frames(20), rate, kind))
    assert result.timeline == Timeline(20, pytest.approx(float(rate), rel=1e-6))
    assert result.frames.shape == (20, 48, 64, 3)
    assert frame_numbers(result.frames) == result.indices == list(range(20))


@pytest.mark.parametrize(
    ("kind", "codec", "options"),
    [
        ("mp4", "libx264", {"x264-params": "scenecut=0:b-adapt=0"}),
        ("mkv", "libx264", {"x264-params": "scenecut=0:b-adapt=0:open-gop=1"}),
        ("mov", "libx265", {"x265-params": "log-level=none:pools=none:scenecut=0:b-adapt=0"}),
        ("webm", "libvpx-vp9", {}),
        ("webm", "libvpx", {}),
        ("mp4", "libsvtav1", {}),
        ("mp4", "mpeg4", {"bf": "2"}),
        ("mkv", "mpeg2video", {"bf": "2"}),
    ],
)
def test_sparse_samples_are_exact_and_skip_the_rest(kind, codec, options, decoded_times):
    data = video_file(numbered_frames(200, 64, 64), 25, kind, codec=codec, options=options, gop_size=10)
    for offset in range(11):
        indices = [offset, 90 + offset, 90 + offset, 189 + offset]
        decoded_times.clear()
        assert frame_numbers(watched(data, indices).frames) == indices
        assert len(decoded_times) <= 40


def test_keyframes_that_need_earlier_frames():
    data = video_file(numbered_frames(100), options={"x264-params": "intra-refresh=1:scenecut=0"}, gop_size=10)
    indices = [31, 50, 72, 99]
    np.testing.assert_array_equal(watched(data, indices).frames, watched(data).frames[indices])


def test_a_ten_minute_video_passes(decoded_times):
    data = video_file(numbered_frames(18_000, 16, 16), 30, options={"preset": "ultrafast"}, gop_size=30)
    indices = np.linspace(0, 17_999, 64).astype(int).tolist()
    result = watched(data, indices)
    assert result.timeline == Timeline(18_000, 30)
    assert frame_numbers(result.frames) == [index % 256 for index in indices]
    assert len(decoded_times) <= 64 * 30


@pytest.mark.parametrize("kind", VIDEO_FORMATS)
def test_one_frame(kind):
    data = video_file([UPRIGHT], kind=kind)
    assert_shows(data, UPRIGHT)
    assert watched(data).timeline == Timeline(1, 10)


@pytest.mark.parametrize("kind", ["mp4", "webm"])
def test_a_variable_rate_is_sampled_evenly_in_time(kind):
    # A screen recording: a second of movement, three seconds of nothing, and another second of movement.
    milliseconds = [*range(0, 1000, 100), *range(4000, 5000, 100)]
    result = watched(video_file(numbered_frames(20), kind=kind, milliseconds=milliseconds, max_b_frames=0))
    assert result.timeline == Timeline(50, pytest.approx(10, rel=0.02))
    assert frame_numbers(result.frames) == [*range(10), *[9] * 30, *range(10, 20)]


def test_webm_without_a_duration():
    data = video_file(numbered_frames(20), kind="webm", muxer_options=LIVE)
    assert av.open(io.BytesIO(data)).duration is None
    result = watched(data)
    assert (result.timeline, frame_numbers(result.frames)) == (Timeline(20, 10), list(range(20)))


@pytest.mark.parametrize("kind", ["mp4", "mkv"])
def test_a_header_that_promises_more_frames(kind, tmp_path):
    data = video_file(numbered_frames(100), kind=kind, max_b_frames=0, gop_size=1)
    if kind == "mp4":
        # Moving the header to the front takes a real file.
        with (
            av.open(io.BytesIO(data)) as source,
            av.open(tmp_path / "a.mp4", "w", options={"movflags": "faststart"}) as target,
        ):
            target.add_stream_from_template(source.streams.video[0])
            target.mux([packet for packet in source.demux() if packet.size])
        data = (tmp_path / "a.mp4").read_bytes()
    result = watched(data[: len(data) * 2 // 3])
    assert 0 < result.timeline.frame_count < 100
    assert frame_numbers(result.frames) == list(range(result.timeline.frame_count))


def test_frames_that_an_edit_trimmed_are_not_shown():
    def trimmed(packets):
        shift = int(Fraction(1, 2) / packets[0].time_base)
        for packet in packets:
            packet.pts, packet.dts = packet.pts - shift, packet.dts - shift
        return packets

    assert frame_numbers(watched(remuxed(video_file(numbered_frames(20)), "mp4", trimmed)).frames) == [*range(5, 20)]


def test_a_recording_that_starts_between_keyframes():
    data = video_file(numbered_frames(30), options={"x264-params": "scenecut=0"}, gop_size=10, max_b_frames=0)
    assert frame_numbers(watched(remuxed(data, "matroska", lambda packets: packets[4:])).frames) == [*range(10, 30)]


@pytest.mark.parametrize(
    ("matrix", "stored"),
    [
        ((0, 1, -1, 0), np.rot90(UPRIGHT)),
        ((-1, 0, 0, -1), np.rot90(UPRIGHT, 2)),
        ((0, -1, 1, 0), np.rot90(UPRIGHT, 3)),
        ((-1, 0, 0, 1), UPRIGHT[:, ::-1]),
        ((1, 0, 0, -1), UPRIGHT[::-1]),
        ((0, 1, 1, 0), UPRIGHT.swapaxes(0, 1)),
    ],
)
@pytest.mark.parametrize("kind", ["mp4", "mov"])
def test_a_phones_rotation_is_applied(matrix, stored, kind):
    assert_shows(with_display_matrix(video_file([stored], kind=kind), *matrix), UPRIGHT)


@pytest.mark.parametrize("kind", ["mp4", "mov", "mkv"])
def test_wide_pixels_become_square(kind):
    assert_shows(video_file([UPRIGHT[:, ::2]], kind=kind, sample_aspect_ratio=Fraction(2)), UPRIGHT, within=6)


@pytest.mark.parametrize("color_range", [1, 2])
@pytest.mark.parametrize("colorspace", [1, 6, 9])
@pytest.mark.parametrize(("kind", "pix_fmt"), [("mp4", "yuv420p"), ("webm", "yuv420p"), ("mov", "yuv420p10le")])
def test_colour_range_and_matrix(kind, colorspace, color_range, pix_fmt):
    green = np.full((48, 64, 3), (30, 220, 40), np.uint8)
    assert_shows(
        video_file([green], kind=kind, colorspace=colorspace, color_range=color_range, pix_fmt=pix_fmt), green, within=3
    )


@pytest.mark.parametrize("transfer", [16, 18])
def test_hdr_looks_like_its_sdr_twin(transfer):
    # The forward direction of BT.2408 and BT.2100: sRGB to BT.2020 light with white at 203 nits, then to a signal.
    to_bt2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    nits = 203 * ((UPRIGHT / 255 + 0.055) / 1.055) ** 2.4 @ to_bt2020.T
    if transfer == 16:
        power = (nits / 10_000) ** (2610 / 16384)
        signal = ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)
    else:
        scene = nits / 1000 * (nits / 1000 @ [0.2627, 0.6780, 0.0593])[..., None] ** (-0.2 / 1.2)
        high = 0.17883277 * np.log(np.maximum(12 * scene, 1) - 0.28466892) + 0.55991073
        signal = np.where(scene <= 1 / 12, np.sqrt(3 * scene), high)
    tags = {"colorspace": 9, "color_primaries": 9, "color_trc": transfer, "pix_fmt": "yuv420p10le"}
    assert_shows(video_file([np.uint8(signal * 255 + 0.5)], kind="mov", **tags), UPRIGHT, within=6)


@pytest.mark.parametrize(
    ("kind", "codec", "pix_fmt"), [("webm", "libvpx-vp9", "yuva420p"), ("mov", "prores_ks", "yuva444p10le")]
)
def test_a_clear_video_is_laid_on_white(kind, codec, pix_fmt):
    ink = np.zeros((48, 64, 4), np.uint8)
    ink[:, :32, 3] = 255
    assert_shows(video_file([ink], kind=kind, codec=codec, pix_fmt=pix_fmt), np.repeat(255 - ink[..., 3:], 3, 2))


def grown(large):
    """A WebM call recording that starts at 64x48, as its header says, and goes on at another size."""
    later = video_file([large], kind="webm")
    (packet, _) = av.open(io.BytesIO(later)).demux()
    packet.pts = packet.dts = 100
    return remuxed(video_file([UPRIGHT], kind="webm"), "webm", lambda packets: [*packets, packet])


def test_a_change_of_size_keeps_the_first():
    frames = watched(grown(np.array(picture(128, 96)))).frames
    assert np.abs(frames.astype(int) - UPRIGHT).mean((1, 2, 3)).max() < 4


@pytest.mark.parametrize(("side", "cause"), [(128, "limit of 4,000 pixels"), (1200, "damaged")])
def test_the_pixel_limit_holds_when_the_header_lies(side, cause):
    with pytest.raises(InputError, match=cause):
        watched(grown(np.array(picture(side, side))), frame_pixels=4000)


def test_64_frames_of_4k_are_shrunk_to_fit():
    data = video_file(numbered_frames(2, 3840, 2160), options={"preset": "ultrafast"})
    frames = watched(with_display_matrix(data, 0, 1, -1, 0), [0] * 32 + [1] * 32, frames_bytes=2**24).frames
    assert 0.98 * 2**24 < frames.nbytes <= 2**24
    assert frames.shape[1] / frames.shape[2] == pytest.approx(16 / 9, rel=0.01)
    assert frame_numbers(frames.swapaxes(1, 2)) == [0] * 32 + [1] * 32


@pytest.mark.parametrize(("kind", "muxer_options"), [("mp4", None), ("webm", LIVE)])
@pytest.mark.parametrize(
    ("limit", "most"), [("video_seconds", 3), ("frame_pixels", 3072), ("frames", 30), ("stored_frames", 30)]
)
def test_limits_refuse_before_decoding(kind, muxer_options, limit, most, decoded_times):
    data = video_file(numbered_frames(30), kind=kind, muxer_options=muxer_options)
    with pytest.raises(InputError, match=f"limit (of|is) {most - 1:,}"):
        watched(data, **{limit: most - 1})
    assert not decoded_times
    assert len(watched(data, **{limit: most}).frames) == 30


def test_a_header_that_promises_fewer_seconds_does_not_lift_the_limit():
    data = video_file(numbered_frames(30), kind="webm")
    assert struct.pack(">d", 3000) in data
    with pytest.raises(InputError, match="limit of 2 seconds"):
        watched(data.replace(struct.pack(">d", 3000), struct.pack(">d", 100)), video_seconds=2)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda: audio_file(tone(), kind="m4a"), "no video track"),
        (lambda: image_file(format="HEIF"), "send it as an image"),
        (lambda: image_file(format="AVIF"), "send it as an image"),
        (lambda: image_file(format="GIF"), "not a readable MP4"),
        (lambda: video_file([UPRIGHT], kind="mov", codec="svq1", pix_fmt="yuv410p"), "codec"),
        (lambda: video_file(numbered_frames(20))[:1000], "not a readable MP4"),
    ],
)
def test_refusals_name_their_cause(write, cause):
    with pytest.raises(InputError, match=cause):
        watched(write())
