"""Which files hold a checkpoint's weights. Importing this does not load torch."""

from pathlib import Path

from shardline.models.errors import SetupError
from shardline.models.loading.json_files import read_json

INDEX = "model.safetensors.index.json"


def weight_files(folder: Path) -> list[Path]:
    if (single := folder / "model.safetensors").exists():
        return [single]
    if (folder / INDEX).exists():
        return [folder / name for name in sorted(set(read_json(folder, INDEX).get("weight_map", {}).values()))]
    raise SetupError(f"{folder} has no model.safetensors or index of them; pickled weights are never loaded.")
