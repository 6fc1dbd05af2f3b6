"""The process that media workers are forked from, so that a new one costs milliseconds and not an import of torch.

It forks once for each connection, and ends with its workers when its standard input closes.
"""

import contextlib
import math
import os
import pickle
import resource
import select
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import psutil

from shardline.cluster.config import ClusterConfig
from shardline.cluster.media.job import Job
from shardline.cluster.startup import collector_paused
from shardline.models.contract.prompt import Item
from shardline.models.errors import InputError, SetupError
from shardline.workers.collectives.wire import Channel, Listener, pack

with collector_paused():
    from shardline.cluster.media.image import decode_image
    from shardline.models.contract.prompter import Prompter
    from shardline.models.loading.versions import description_digest, require_description
    from shardline.models.registry import load_prompter

NICENESS, NICENESS_STEP = 10, 1.25
"""Linux gives this niceness a tenth of a core that a rank wants. Each one more divides that by the step."""


def main() -> None:
    config: ClusterConfig = pickle.load(sys.stdin.buffer)
    listener = Listener("127.0.0.1")
    os.write(sys.stdout.fileno(), pack(listener.address))
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with collector_paused():
        for spec in config.models:
            with contextlib.suppress(SetupError):  # The gateway reports it.
                prompter_of(spec.model, description_digest(Path(spec.model)))
    while sys.stdin not in select.select([sys.stdin, listener.socket], [], [])[0]:
        channel = listener.accept()
        if os.fork() == 0:
            try:
                listener.socket.close()
                work(channel, config)
            finally:
                os._exit(0)
        channel.release()
    os.killpg(0, signal.SIGKILL)


def work(channel: Channel, config: ClusterConfig) -> None:
    most = psutil.Process().memory_info().vms + config.limits.decode_bytes
    with contextlib.suppress(ValueError):  # A lower limit is in force already.
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
    channel.send(os.getpid())
    while True:
        job, data, crowd = channel.receive()
        job = replace(job, data=bytes(data))
        del data
        # All of a rank's threads wait while one is displaced, so the files being decoded divide that tenth among them.
        # Niceness cannot be taken back, but it belongs to a thread.
        niceness = NICENESS + round(math.log(crowd, NICENESS_STEP))
        try:
            with ThreadPoolExecutor(initializer=os.nice, initargs=(niceness,)) as thread:
                channel.send(_contiguous(thread.submit(process, job, config).result()))
        except (InputError, SetupError) as error:
            channel.send(error)
        except MemoryError:
            channel.send(InputError(f"The {job.modality} needs more memory to decode than the server allows."))
        except Exception as error:
            channel.send(InputError(f"The {job.modality} could not be processed: {type(error).__name__}: {error}"))


def process(job: Job, config: ClusterConfig) -> list[Item]:
    prompter, limits = prompter_of(job.folder, job.description), config.media
    if job.modality == "image":
        return [prompter.process(decode_image(job.data, limits), job.options)]
    # PyAV is imported only when it is needed.
    if job.modality == "audio":
        from shardline.cluster.media.audio import decode_audio

        sound = decode_audio(job.data, prompter.sample_rate, limits)
        return [prompter.process(clip, job.options) for clip in (prompter.clips(sound) if job.in_clips else [sound])]
    from shardline.cluster.media.video import decode_video

    video = decode_video(job.data, lambda timeline: prompter.choose_frames(timeline, job.options), limits)
    return [prompter.process(video, job.options)]


def _contiguous(items: list[Item]) -> list[Item]:
    """Only an array without gaps travels beside a pickle. Any other would be copied on the gateway's event loop."""
    for item in items:
        for piece in item.pieces:
            piece.arrays = {name: np.asarray(array, order="C") for name, array in piece.arrays.items()}
    return items


@lru_cache(64)
def prompter_of(folder: str, description: str) -> Prompter:
    require_description(Path(folder), description)
    return load_prompter(Path(folder))


if __name__ == "__main__":
    with contextlib.suppress(BrokenPipeError, EOFError):  # The gateway ended while this was starting.
        main()
