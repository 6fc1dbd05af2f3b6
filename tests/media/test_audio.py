import io
import wave

import numpy as np
import pytest

from shardline.cluster.media import audio
from shardline.cluster.media.audio import decode_audio
from shardline.cluster.media.limits import MediaLimits
from shardline.models.errors import InputError
from tests.support.media_files import AUDIO_FORMATS, audio_file, numbered_frames, tone, video_file

LIMITS = MediaLimits()


def heard(data, limits=LIMITS):
    return decode_audio(data, 16000, limits).samples


def assert_sounds_like(data, twin, within, padding=0):
    samples = heard(data)
    assert samples.dtype == np.float32
    assert 0 <= len(samples) - len(twin) <= padding
    assert np.abs(samples[: len(twin)] - twin)[100:-100].mean() < within


def plain_wav(samples, rate=16000):
    """With no channel mask, as most programs write it."""
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((samples.shape[1], 2, rate, 0, "NONE", ""))
        writer.writeframes((samples * 32768).astype("<i2").tobytes())
    return file.getvalue()


@pytest.mark.parametrize("kind", AUDIO_FORMATS)
def test_every_format_is_its_mono_twin(kind):
    stereo = np.stack([tone(1, 48000), tone(1, 48000, 660)], 1)
    assert_sounds_like(audio_file(stereo, 48000, kind), (tone() + tone(pitch=660)) / 2, 0.03, padding=400)


@pytest.mark.parametrize("rate", [8000, 11025, 16000, 44100, 96000])
@pytest.mark.parametrize("codec", ["pcm_u8", "pcm_s16le", "pcm_s24le", "pcm_s32le", "pcm_f32le", "pcm_f64le"])
def test_any_rate_and_depth(rate, codec):
    assert_sounds_like(audio_file(tone(1, rate), rate, codec=codec), tone(), 5e-3 if codec == "pcm_u8" else 1e-4)


def test_samples_at_the_models_rate_are_untouched():
    np.testing.assert_array_equal(heard(audio_file(tone(), codec="pcm_f32le")), tone())


def test_a_pitch_above_the_new_rate_does_not_alias():
    assert_sounds_like(audio_file(tone(1, 48000, 15000), 48000), np.zeros(16000), 1e-3)


@pytest.mark.parametrize("count", [1, 2, 3, 6, 8, 12])
def test_channels_are_averaged(count):
    channels = np.stack([tone(pitch=200 + 100 * index) for index in range(count)], 1)
    assert_sounds_like(plain_wav(channels), channels.mean(1), 1e-4)


def test_a_surround_layout_is_averaged_evenly():
    channels = np.stack([tone(pitch=200 + 100 * index) for index in range(8)], 1)
    assert_sounds_like(audio_file(channels, kind="flac", layout="7.1"), channels.mean(1), 1e-4)


def test_floats_on_another_scale_are_brought_to_full_range():
    assert_sounds_like(audio_file(tone() * 32768, codec="pcm_f32le"), tone() * 2, 1e-4)


@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0xFFFFFFFF])
def test_a_streamed_wav_has_no_true_size(size):
    data, field = plain_wav(tone()[:, None]), size.to_bytes(4, "little")
    assert_sounds_like(data[:4] + field + data[8:40] + field + data[44:], tone(), 1e-4)


def test_a_browsers_recording_has_no_duration():
    data = audio_file(tone(1, 48000), 48000, "webm", muxer_options={"live": "1"})
    assert_sounds_like(data, tone(), 0.03, padding=400)


def test_joined_mp3s_are_heard_whole():
    stereo = np.stack([tone(1, 44100, 880)] * 2, 1)
    samples = heard(audio_file(tone(), kind="mp3") + audio_file(stereo, 44100, "mp3") + b"TAG" + bytes(125))
    assert len(samples) / 16000 == pytest.approx(2, abs=0.2)
    assert [np.abs(np.fft.rfft(half, 16000)).argmax() for half in (samples[:16000], samples[-16000:])] == [440, 880]


@pytest.mark.parametrize("kind", AUDIO_FORMATS)
def test_a_long_sound_is_refused_before_decoding(kind, monkeypatch):
    data = audio_file(tone(3), kind=kind, muxer_options={"live": "1"} if kind == "webm" else None)
    assert len(heard(data, MediaLimits(audio_seconds=3))) >= 48000
    monkeypatch.delattr(audio, "decoded")
    with pytest.raises(InputError, match="limit of 2 seconds"):
        heard(data, MediaLimits(audio_seconds=2))


def test_the_limit_holds_when_the_header_lies():
    # An MP4 that says its clock runs ten times as fast, so that every packet seems a tenth as long.
    data = bytearray(audio_file(tone(3), kind="m4a", muxer_options={"use_editlist": "0"}))
    timescale = data.rindex(b"mdhd") + 16
    data[timescale : timescale + 4] = (160_000).to_bytes(4, "big")
    limits = MediaLimits(audio_seconds=2)
    audio.check_header(bytes(data), limits)
    with pytest.raises(InputError, match="limit of 2 seconds"):
        heard(bytes(data), limits)


@pytest.mark.parametrize("kind", ["wav", "flac", "m4a", "webm"])
def test_a_truncated_sound_is_refused(kind):
    data = audio_file(tone(4), kind=kind, muxer_options={"movflags": "frag_keyframe"} if kind == "m4a" else None)
    with pytest.raises(InputError, match="truncated"):
        heard(data[: len(data) * 3 // 4])


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda: plain_wav(np.zeros((0, 1))), "no samples"),
        (lambda: plain_wav(np.zeros((10, 1)), rate=1), "sample rate"),
        (lambda: audio_file(np.full(100, np.nan), codec="pcm_f32le"), "not finite"),
        (lambda: audio_file(tone(), codec="adpcm_yamaha"), "codec"),
        (lambda: video_file(numbered_frames(1)), "no audio track"),
    ],
)
def test_refusals_name_their_cause(write, cause):
    with pytest.raises(InputError, match=cause):
        heard(write())
