"""Eight clients over gRPC against transformers' batched `generate`, on a mid-sized random checkpoint of each family."""

import shutil
import sys
import tempfile
import time
from pathlib import Path

from shardline import Cluster
from tests.families import SUBJECTS
from tests.support.conversations import ask, picture

CLIENTS, TOKENS, ROUNDS = 8, 64, 3
QUESTION = "What is this?"


def rate(generate, pictures):
    began = time.perf_counter()
    generate(pictures)
    return CLIENTS * TOKENS / (time.perf_counter() - began)


def compare(cluster, family, folder):
    reference = SUBJECTS[family].reference(SUBJECTS[family].write(folder, mid_sized=True))
    cluster.client.load(str(folder), name=family)
    contenders = [
        lambda images: cluster.generate([QUESTION] * CLIENTS, images, model=family, max_tokens=TOKENS, ignore_eos=True),
        lambda images: reference.generate_batch([ask(image, QUESTION) for image in images], TOKENS),
    ]
    batches = [[picture(CLIENTS * batch + client) for client in range(CLIENTS)] for batch in range(ROUNDS + 1)]
    _, *rounds = [[rate(generate, images) for generate in contenders] for images in batches]
    ours, theirs = sorted(rounds, key=lambda rates: rates[0] / rates[1])[ROUNDS // 2]
    print(f"{family}: {ours:.0f} tokens/s against {theirs:.0f}, {ours / theirs:.2f}x", flush=True)
    cluster.client.unload(family)
    shutil.rmtree(folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, Cluster(SUBJECTS["llava"].write(Path(scratch, "idle"))) as cluster:
        for family in sys.argv[1:] or SUBJECTS:
            compare(cluster, family, Path(scratch, family))
