"""What a model's version notices, and what the hub's refusals say."""

import os
import shutil
from unittest import mock

import huggingface_hub
import pytest
import torch
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from safetensors.torch import save_file

from shardline.models.errors import SetupError
from shardline.models.loading import versions
from shardline.models.loading.hub import locate
from shardline.models.loading.versions import locate_version, pin, unchanged


def write(folder, **changes):
    """Write a checkpoint with a small tensor between two large ones."""
    folder.mkdir(exist_ok=True)
    tensors = {"a": torch.zeros(2**20), "b": torch.zeros(8), "c": torch.zeros(2**20)}
    for name, index in changes.items():
        tensors[name][index] = 1
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text("{}")
    return str(folder)


@pytest.mark.parametrize("change", [{"b": 3}, {"a": -1}, {"c": 0}, {"c": slice(500_000, 510_000)}])
def test_samples_of_a_large_file_notice_any_tensor_that_was_trained(change, tmp_path, monkeypatch):
    monkeypatch.setattr(versions, "WHOLE_FILE_BYTES", 2**20)
    model = write(tmp_path)
    _, version = pin(model)
    write(tmp_path, **change)
    with pytest.raises(SetupError, match=r"The weights in .* have changed .* `shardline load`"):
        locate_version(model, version, weights=True)
    assert locate_version(model, version, weights=False) == tmp_path


def test_a_copy_or_a_trainers_log_is_the_same_version_and_another_tokenizer_is_not(tmp_path):
    _, version = pin(write(tmp_path / "first"))
    copy = shutil.copytree(tmp_path / "first", tmp_path / "copy", copy_function=shutil.copy)
    (copy / "trainer_state.json").write_text("{}")
    assert pin(str(copy))[1] == version
    (copy / "tokenizer.json").write_text("{}")
    with pytest.raises(SetupError, match="config, tokenizer or processor files"):
        locate_version(str(copy), version, weights=False)


def test_weights_that_are_written_while_they_load_are_noticed(tmp_path):
    write(tmp_path)
    with pytest.raises(SetupError, match="have changed"), unchanged(tmp_path):
        os.utime(tmp_path / "model.safetensors", (0, 0))


def test_a_push_to_the_hub_does_not_move_a_declared_model(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--someone--model"
    (repository / "refs").mkdir(parents=True)
    (repository / "snapshots").mkdir()

    def push(commit):
        write(repository / "snapshots" / commit)
        (repository / "refs" / "main").write_text(commit)

    push("a" * 40)
    folder, version = pin("someone/model")
    push("b" * 40)
    assert locate_version("someone/model", version, weights=True) == folder
    assert (version, pin("someone/model")[1]) == ("a" * 40, "b" * 40)


@pytest.mark.parametrize(
    ("refusal", "words"),
    [
        (GatedRepoError, "is gated: accept its terms"),
        (RepositoryNotFoundError, "may be misspelt, or .* private or gated"),
    ],
)
def test_a_refusal_of_the_hub_says_what_it_may_mean(refusal, words):
    error = refusal("401 Client Error", response=mock.Mock(headers={}))
    with (
        mock.patch.object(huggingface_hub, "snapshot_download", side_effect=error),
        pytest.raises(SetupError, match=f"{words}.*HF_TOKEN"),
    ):
        locate("someone/model")
