"""A checkpoint's JSON files."""

import json
from pathlib import Path
from typing import Any

from shardline.models.errors import SetupError


def read_json(folder: Path, name: str) -> dict[str, Any]:
    try:
        found = json.loads((folder / name).read_bytes())
    except (OSError, ValueError) as error:
        raise SetupError(f"{folder} has no readable {name}: {error}.") from None
    if not isinstance(found, dict):
        raise SetupError(f"{folder / name} does not hold a JSON object.")
    return found
