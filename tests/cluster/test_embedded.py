"""`Cluster`, and through it every family."""

import os
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest

from shardline import Cluster, ShardlineError
from shardline.cluster.gateway.text import TextStream
from shardline.cluster.media.audio import decode_audio
from shardline.cluster.media.limits import MediaLimits
from shardline.models.contract.prompter import Sound
from shardline.models.registry import load_prompter
from tests.families import SUBJECTS
from tests.support.conversations import Clip, ask, picture, sound
from tests.support.media_files import audio_file, video_file
from tests.support.serving import SHARDLINE, until

pytestmark = pytest.mark.cluster

TOKENS = {"max_tokens": 8, "ignore_eos": True}


@pytest.fixture(scope="module")
def cluster(tiny):
    with Cluster(tiny("llava"), name="first", dtype="float32") as started:
        yield started


def test_a_list_is_answered_in_order_whatever_the_batch_size(cluster):
    prompts, images = ["One", "Two", "Two", "Two"], [picture(0), [picture(1), picture(2)], None, None]
    request = TOKENS | {"model": "first", "temperature": 2}
    answers = cluster.generate(prompts, images, seed=3, **request)
    assert answers[1].token_ids == cluster.client.generate("Two", images=images[1], seed=4, **request).token_ids
    assert answers[2].token_ids != answers[3].token_ids
    one_by_one = cluster.generate(prompts, images, seed=3, max_batch_size=1, **request)
    assert [each.token_ids for each in one_by_one] == [each.token_ids for each in answers]
    with pytest.raises(ValueError, match="4 prompts but 1 entries"):
        cluster.generate(prompts, [None])


def test_a_cluster_changes_nothing_global_in_its_callers_process(tiny):
    program = f"""
import gc, os, signal, sys
def state():
    return dict(os.environ), gc.get_freeze_count(), sys.excepthook, signal.getsignal(signal.SIGTERM)
from shardline import Cluster
before = state()
with Cluster({str(tiny("llava"))!r}, dtype="bfloat16") as cluster:
    assert cluster.generate(["Hello"], max_tokens=1)[0].token_ids
    assert state() == before
assert not {{"ray", "torch"}} & set(sys.modules)
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (run.returncode, run.stdout, run.stderr) == (0, "", "")


def as_sent(part):
    """A part as a client sends it, in formats that lose nothing."""
    if isinstance(part, Clip):
        return {"video": video_file(part.frames, rate=int(part.rate), kind="mkv", codec="ffv1", pix_fmt="bgr0")}
    if isinstance(part, Sound):
        return {"audio": audio_file(part.samples, codec="pcm_f32le")}
    return part if isinstance(part, str) else {"image": part}


@pytest.mark.parametrize("family", SUBJECTS)
def test_each_family_answers_as_its_reference(cluster, family, tiny):
    subject, client = SUBJECTS[family], cluster.client
    client.load(tiny(family), name=family, dtype="float32")
    reference = subject.reference(tiny(family))
    for conversation in subject.conversations().values():
        messages = [{"role": role, "content": [as_sent(part) for part in parts]} for role, parts in conversation]
        assert client.generate(messages, model=family, **TOKENS).token_ids == reference.answer(conversation, 8).tokens
    if "audio" in next(model.modalities for model in client.models() if model.name == family):
        check_transcription(client, family, reference, load_prompter(tiny(family)))
    else:
        with pytest.raises(ShardlineError, match="but this model takes text, image"):
            client.transcribe(b"RIFF", model=family)
    client.unload(family)


def check_transcription(client, model, reference, prompter):
    def expected(instruction, samples):
        tokens = reference.answer(ask(instruction, Sound(samples)), 8).tokens
        # Random bytes decode differently all at once than as they come.
        stream = TextStream(lambda ids: reference.processor.tokenizer.decode(ids, skip_special_tokens=True))
        return "".join(stream.push(token, is_last=count == 8) for count, token in enumerate(tokens, 1)).strip()

    speech = sound(0).samples
    languages = {"language": "de", "target_language": "en"}
    translated = client.transcribe(audio_file(speech, codec="pcm_f32le"), model=model, sampling=TOKENS, **languages)
    assert translated.text == expected("Translate this audio from German into English.", speech)

    pause = np.zeros(16000, np.float32)
    long = audio_file(np.concatenate([sound(1, 25).samples, pause, sound(2, 25).samples, pause, speech]), kind="flac")
    clips = prompter.clips(decode_audio(long, 16000, MediaLimits()))
    assert len(clips) > 2
    assert sum(len(clip.samples) for clip in clips) == 60 * 16000
    texts = [expected("Transcribe this audio.", clip.samples) for clip in clips]
    assert client.transcribe(long, model=model, sampling=TOKENS).text == " ".join(texts)
    with pytest.raises(ShardlineError, match="language is 'german', which is not an ISO 639-1 code"):
        client.transcribe(long, model=model, language="german")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_leaves_nothing(tiny, stop, tmp_path):
    before = {folder: set(os.listdir(folder)) for folder in ("/dev/shm", "/tmp")}
    command = [*SHARDLINE, "run", tiny("llava"), "--tp", "2", "Hello"]
    environment = os.environ | {"HOME": str(tmp_path)}
    run = psutil.Popen(command, env=environment, stderr=subprocess.PIPE, text=True, start_new_session=True)
    until(lambda: sum(each.name().startswith("ray::Rank") for each in run.children(recursive=True)) == 2)
    processes = run.children(recursive=True)
    os.killpg(run.pid, stop)
    assert "Traceback" not in run.communicate(timeout=120)[1]
    until(lambda: not [each for each in processes if each.is_running()], 30)
    assert set(os.listdir("/dev/shm")) <= before["/dev/shm"]
    assert not [name for name in set(os.listdir("/tmp")) - before["/tmp"] if name.startswith("shardline-")]
    assert not (tmp_path / ".ray").exists()
