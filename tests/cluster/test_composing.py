"""Requests from Python values and from the command line, without a server."""

import os

import pytest
from click.testing import CliRunner

from shardline import Client
from shardline.cluster.cli.asking import ask
from shardline.cluster.composing import compose
from shardline.models.errors import InputError
from shardline.protos import inference_pb2 as pb


@pytest.mark.parametrize(
    ("prompt", "fields", "words"),
    [
        (["One", "Two"], {}, "a list of messages"),
        ({"role": "user", "content": "Hi"}, {}, "a list of messages"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}], {}, "A part is"),
        ([{"role": "user", "content": [{"type": "image"}]}], {}, "A part is"),
        ([{"role": "user", "content": [b"bytes"]}], {}, "A part is"),
        ("Hi", {"max_token": 3}, "max_token"),
        ("Hi", {"max_tokens": 2**40}, "out of range"),
        ("\udcff", {}, "surrogate"),
    ],
)
def test_a_malformed_request_is_refused_with_its_cause(prompt, fields, words):
    with pytest.raises(InputError, match=words):
        compose(prompt, **fields)


@pytest.mark.parametrize(("flags", "tiling"), [([], None), (["--tiling"], True), (["--no-tiling"], False)])
def test_the_command_line_sends_a_piped_file_and_only_the_options_given(monkeypatch, flags, tiling):
    sent = []
    monkeypatch.setattr(Client, "stream", lambda _, prompt, **request: sent.append(compose(prompt, **request)) or [])
    source, sink = os.pipe()
    os.write(sink, b"pixels")
    os.close(sink)
    CliRunner().invoke(ask, ["Hi", "--image", f"/dev/fd/{source}", "--temperature", "0", "--priority", "-2", *flags])
    os.close(source)
    (request,) = sent
    assert list(request.messages[0].parts) == [pb.Part(image=pb.Media(data=b"pixels")), pb.Part(text="Hi")]
    assert (request.sampling, request.priority) == (pb.Sampling(temperature=0), -2)
    assert request.media_options == pb.MediaOptions(tiling=tiling)
