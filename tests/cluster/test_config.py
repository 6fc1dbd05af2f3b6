"""The config file, and mistakes on the command line."""

import json
import subprocess
import sys

import pytest

from shardline.cluster.config import ModelSpec
from shardline.cluster.config_file import read_config
from shardline.cluster.gateway.card import pinned
from shardline.cluster.planning import workable_shapes
from shardline.models.errors import SetupError
from tests.families import SUBJECTS
from tests.support.serving import shardline

CONFIG = "models:\n  - model: weights  # café\n    tp: 2\nmedia:\n  url_hosts: [images.example]\n"


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "weights").mkdir()
    (path := tmp_path / "cluster.yaml").write_text(CONFIG, encoding, newline=newline)
    config = read_config(path)
    assert [(spec.name, spec.model, spec.tp) for spec in config.models] == [("weights", str(tmp_path / "weights"), 2)]
    assert config.media.url_hosts == ("images.example",)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("modles: []", "modles: unknown key"),
        ("models: [{model: a, replica: 2}]", "models.0.replica: unknown key"),
        ("limits: {item: 2}", "limits.item: unknown key"),
        ("limits: {items: -2}", "items must be"),
        ("limits: {held_bytes: 1000}", "at least twice request_bytes"),
        ("models: [{model: a, tp: two}]", "models.0.tp: Input should be a valid integer"),
        ("models: [{model: a, tp: true}]", "models.0.tp: Input should be a valid integer"),
        ("models: [{model: a, tp: 0}]", "tp must be at least 1"),
        ("models: [{model: a, dtype: fp32}]", "models.0.dtype: Input should be 'auto'"),
        ("models: [{model: a, tp: 1, tp: 2}]", 'duplicate key "tp"'),
        ("models: [{model: a}, {model: a}]", "Two models are named 'a'"),
        ("models: [{tp: 2}]", "models.0.model: Field required"),
        ("models: [", "line 1"),
        ("", "the top level: Input should be an object"),
    ],
)
def test_a_wrong_key_or_value_is_named(tmp_path, text, words):
    (path := tmp_path / "cluster.yaml").write_text(text)
    with pytest.raises(SetupError, match=words):
        read_config(path)


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("arguments", "sentence"),
    [
        (["run", "/no/such/model", "Hi"], "'/no/such/model' is neither a folder nor a Hugging Face model id."),
        (["run", "{llava}", "Hi", "--image", "none.png"], "[Errno 2] No such file or directory: 'none.png'"),
        (
            ["run", "{llava}", "Hi", "--tp", 5],
            "A tensor-parallel size of 5 is more than the model's 4 attention heads.",
        ),
        (["serve", "{llava}", "--port", 0, "--tp", 2, "--device", "cuda"], "needs 2 GPU(s), and the cluster has 0"),
        (["serve", "{llava}", "--host", "0.0.0.0"], "needs SHARDLINE_API_KEYS, or --no-auth"),
    ],
)
def test_a_mistake_gets_one_sentence(tiny, arguments, sentence):
    result = shardline(*(str(each).format(llava=tiny("llava")) for each in arguments))
    assert result.returncode == 1
    assert sentence in result.stderr
    assert len(result.stderr.splitlines()) == 1, result.stderr


def test_a_version_cannot_be_set(tiny):
    with pytest.raises(SetupError, match="write the model as ID@REVISION"):
        pinned(ModelSpec(model=str(tiny("llava")), version="v2"))


def test_plan_needs_only_a_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SUBJECTS["llava"].published_config()))
    lines = shardline("plan", tmp_path, "--gpus", 4, "--gpu-memory", 24).stdout.splitlines()
    # 7.05 billion weights of two bytes each, and 512 KiB of keys and values a token.
    assert lines[1].split() == ["1", "1", "4", "13.1", "5.5", "11,196"]
    assert lines[-1] == "Recommended: --tp 4 --pp 1 --replicas 1"


def test_plan_says_that_a_model_is_unreadable_and_not_that_it_is_too_large(tmp_path):
    config = SUBJECTS["llava"].published_config() | {"quantization_config": {"quant_method": "awq"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(SetupError, match="quantized with 'awq' are not supported"):
        list(workable_shapes(tmp_path, gpus=8, gpu_bytes=80 * 2**30))


def test_a_client_loads_neither_torch_nor_ray():
    code = "import sys; from shardline import Client, AsyncClient; print({'torch', 'ray'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
