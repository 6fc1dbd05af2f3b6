"""What the gateway knows about a model without its weights."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardline.cluster.config import ModelSpec
from shardline.models.errors import SetupError
from shardline.models.loading.json_files import read_json
from shardline.models.loading.versions import description_digest, locate_version, pin

if TYPE_CHECKING:
    from shardline.models.contract.prompter import Prompter

# Sampling's fields, by their names in a generation config.
DEFAULTED = {name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")} | {
    "max_new_tokens": "max_tokens"
}


@dataclass(frozen=True)
class Card:
    folder: Path
    description: str
    """The digest of the small files that the rest was read from."""
    prompter: "Prompter"
    context: int
    cross_attends: bool
    defaults: dict[str, Any]
    """The checkpoint's own values for Sampling's fields."""
    stop_tokens: frozenset[int]

    def decode(self, token_ids: list[int], skip_special_tokens: bool = True) -> str:
        text: str = self.prompter.tokenizer.backend_tokenizer.decode(token_ids, skip_special_tokens)
        return text


def read_card(model: str, version: str = "") -> Card:
    # Imported here, on a thread, so that the gateway listens and Ray starts while torch loads.
    from shardline.models.registry import identify, load_prompter

    folder = locate_version(model, version, weights=False)
    prompter = load_prompter(folder)
    text = prompter.config.text_config
    name = "generation_config.json"
    generation = read_json(folder, name) if (folder / name).exists() else {"eos_token_id": text.eos_token_id}
    defaults = {ours: generation[theirs] for theirs, ours in DEFAULTED.items() if generation.get(theirs) is not None}
    defaults["temperature"] = defaults.get("temperature", 1) if generation.get("do_sample") else 0
    ends = generation.get("eos_token_id")
    stop_tokens = {*(ends if isinstance(ends, list) else [ends]), prompter.tokenizer.eos_token_id} - {None}
    cross_attends = identify(folder)[0].model.cross_attends
    return Card(
        folder,
        description_digest(folder),
        prompter,
        text.max_position_embeddings,
        cross_attends,
        defaults,
        frozenset(stop_tokens),
    )


def pinned(spec: ModelSpec) -> tuple[ModelSpec, Path]:
    """Return a spec with the version that its model has now, and the folder of that version's small files."""
    if spec.version:
        raise SetupError("version is not a setting; to choose a revision, write the model as ID@REVISION.")
    folder, version = pin(spec.model, with_weights=not spec.random_weights)
    return replace(spec, version=version), folder


def check_shape(spec: ModelSpec, folder: Path) -> None:
    """Refuse a model, a split or an adapter that cannot work, before any rank is started for it."""
    from shardline.models.adapters.reading import AdapterReader
    from shardline.models.loading.shapes import outline

    outline(folder, spec.tp, spec.pp, spec.encoder_parallel == "tensor")
    if spec.lora:
        reader = AdapterReader(folder)
        for adapter in filter(None, map(spec.adapter, spec.lora)):
            reader.read(adapter)
