"""Finds a checkpoint's folder, downloading it if need be."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils.tqdm import tqdm

from shardline.models.errors import SetupError

# Never code and never pickles. Subfolders hold exports for other runtimes.
DESCRIPTION = ["*.json", "*.jinja", "*.txt", "*.model", "*.ttf"]
WEIGHTS = ["model*.safetensors"]


class DelayedBar(tqdm):
    """Appears only once a download takes a while, so that a cached model prints nothing."""

    monitor_interval = 0  # Its thread would outlive the bar, in a process that forks decoders.

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"delay": 2})  # type: ignore[no-untyped-call]

    def refresh(self, *arguments: Any, **options: Any) -> None:
        # The hub renames its bars as it ends, which would draw them despite the delay.
        if not self.disable and self.format_dict["elapsed"] >= self.delay:
            super().refresh(*arguments, **options)


def locate(model: str, weights: bool = True, on_progress: Callable[[], None] = lambda: None) -> Path:
    """Return the folder of `model`, which is a folder or a Hugging Face id with an optional `@revision`."""
    if (folder := Path(model).expanduser()).is_dir():
        return folder.resolve()
    name, _, revision = model.partition("@")
    patterns = DESCRIPTION + WEIGHTS * weights

    class Bar(DelayedBar):
        def update(self, n: float | None = 1) -> None:
            on_progress()
            super().update(n)

    try:
        path = huggingface_hub.snapshot_download(
            name, revision=revision or None, allow_patterns=patterns, ignore_patterns=["*/*"], tqdm_class=Bar
        )
    except HFValidationError:
        raise SetupError(f"{model!r} is neither a folder nor a Hugging Face model id.") from None
    except OSError as error:
        cause = " ".join(str(error).split("\n")[0].split())
        raise SetupError(f"{model!r} is not a folder, and Hugging Face did not supply it: {cause}") from None
    return Path(path)


def edition(folder: Path) -> int:
    """Changes when the files that describe the model do, as when a new checkpoint is saved over the old."""
    return max((file.stat().st_ctime_ns for pattern in DESCRIPTION for file in folder.glob(pattern)), default=0)
