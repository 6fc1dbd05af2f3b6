"""Reading checkpoints."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from shardline.models.contract.model import Placement
from shardline.models.errors import SetupError
from shardline.models.kernels.products import GpuProduct
from shardline.models.loading.hub import locate
from shardline.models.loading.loader import load_model
from shardline.models.loading.precision import Precision
from shardline.models.loading.shapes import outline
from shardline.models.loading.weights import Checkpoint
from shardline.models.parallel.group import Group
from shardline.models.registry import load_prompter
from shardline.workers.local import local_engine
from shardline.workers.requests import Request, Sampling
from shardline.workers.settings import EngineSettings
from tests.support.conversations import CASES, build_prompt

HEAD = "language_model.lm_head.weight"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny("llava"), tmp_path / "llava")


def load(folder, placement=None):
    return load_model(folder, placement or Placement(), torch.device("cpu"), Precision(torch.float32))


def answer(folder, prompt, **settings):
    with local_engine(EngineSettings(model=str(folder), **settings)) as engine:
        return [output.token for output in engine.generate([Request(0, prompt, Sampling(max_tokens=8))])[0]]


def test_many_files_load_as_one_does(folder, monkeypatch):
    prompt = build_prompt(load_prompter(folder), CASES["image"])
    expected = answer(folder, prompt)
    tensors = load_file(folder / "model.safetensors")
    homes = {name: f"model-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for home in set(homes.values()):
        save_file({name: tensor for name, tensor in tensors.items() if homes[name] == home}, folder / home)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    (folder / "model.safetensors").unlink()
    monkeypatch.setattr("shardline.models.loading.weights.MAPPED_VALUES", 5000)
    assert answer(folder, prompt) == expected


def test_random_weights_need_only_a_config(folder, tmp_path):
    prompt = build_prompt(load_prompter(folder), CASES["image"])
    shutil.copy(folder / "config.json", tmp_path)
    assert len(answer(tmp_path, prompt, random_weights=True, tp=2)) == 8


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda tensors: tensors.pop(HEAD), "lacks 1 of the model's tensors, such as lm_head.weight"),
        (lambda tensors: tensors.update(extra=torch.zeros(1)), "tensor extra is not part of this model"),
        (lambda tensors: tensors.update({HEAD: torch.zeros(9, 64)}), r"shape \(9, 64\), but the config implies"),
    ],
)
def test_a_checkpoint_must_match_its_config(folder, change, words):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(SetupError, match=words):
        load(folder)


def test_pickled_weights_and_unknown_families_are_refused(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(SetupError, match="pickled weights are never loaded"):
        load(folder)
    (folder / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(SetupError, match="'gpt2' is not one that Shardline serves"):
        load(folder)
    with pytest.raises(SetupError, match="neither a folder nor a Hugging Face model id"):
        locate("/no/such/folder")


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("config.json", "[]", "does not hold a JSON object"),
        ("config.json", '{"model_type": []}', "not one that Shardline serves"),
        ("config.json", '{"model_type": "llava", "text_config": {"hidden_size": "wide"}}', "malformed.*hidden_size"),
        ("config.json", '{"model_type": "llava", "text_config": {"model_type": "novel"}}', "malformed.*novel"),
        ("model.safetensors.index.json", '{"weight_map": {"a', "no readable model.safetensors.index.json"),
        ("model.safetensors.index.json", "{}", "The checkpoint lacks"),
    ],
)
def test_a_damaged_file_is_named(folder, name, text, words):
    (folder / "model.safetensors").unlink()
    (folder / name).write_text(text)
    with pytest.raises(SetupError, match=words):
        load(folder)


@pytest.mark.weights
@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_reads_and_holds_only_its_share(smolvlm, rank, monkeypatch):
    def is_decoder(name):
        return not name.startswith(("tower", "connector"))

    read, original = [], Checkpoint.read

    def counted(self, cut):
        tensor = original(self, cut)
        read.append(tensor.numel() * is_decoder(cut.name))
        return tensor

    monkeypatch.setattr(Checkpoint, "read", counted)
    load(smolvlm, Placement(Group(rank, 2)))
    whole = sum(tensor.numel() for name, tensor in outline(smolvlm, 1, 1)[0].named_parameters() if is_decoder(name))
    assert 0.4 < sum(read) / whole <= 0.6


def test_a_tied_head_shares_the_embeddings_memory(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items() if name != HEAD}
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    model = load_model(folder, Placement(Group(1, 2)), torch.device("cpu"), Precision(torch.float32, GpuProduct))
    assert model.lm_head.product.weight.data_ptr() == model.embed_tokens.weight.data_ptr()
