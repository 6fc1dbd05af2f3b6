"""A server whose embedded Ray has died ends, and leaves nothing behind."""

import os

import pytest

from shardline import ShardlineError
from tests.support.serving import Serving, until

pytestmark = pytest.mark.cluster


def part_of(server, word):
    return next(each for each in server.descendants() if word in " ".join(each.cmdline()[:3]))


def assert_ends(server, processes, folder, part):
    assert server.process.wait(60) == 1
    assert server.log.read_text().endswith(f"The embedded Ray's {part} has died, so the server stops.\n")
    until(lambda: not [each for each in processes if each.is_running() and each.status() != "zombie"], 30)
    assert not os.path.exists(folder)


def test_requests_fail_and_the_server_ends_when_its_raylet_dies(tiny, tmp_path):
    with Serving(tmp_path, tiny("llava"), "--dtype", "float32") as server:
        processes, folder = server.descendants(), part_of(server, "control.head").cmdline()[-1]
        stream = server.client.stream("Hello", max_tokens=2000, ignore_eos=True)
        next(stream)
        next(each for each in processes if each.name().startswith("ray::Rank")).suspend()
        part_of(server, "raylet/raylet").kill()
        with pytest.raises(ShardlineError) as failure:
            list(stream)
        assert failure.value.code.name == "UNAVAILABLE"
        assert_ends(server, processes, folder, "raylet")


@pytest.mark.parametrize(("word", "part"), [("gcs_server", "gcs_server"), ("control.head", "head process")])
def test_it_ends_when_any_other_part_dies(word, part, tmp_path):
    with Serving(tmp_path, config={"models": []}) as server:
        processes, folder = server.descendants(), part_of(server, "control.head").cmdline()[-1]
        part_of(server, word).kill()
        assert_ends(server, processes, folder, part)
