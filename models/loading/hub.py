"""Finds a checkpoint's folder, downloading it if need be."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils.tqdm import tqdm

from shardline.models.errors import SetupError

# Never code and never pickles. Subfolders hold exports for other runtimes.
DESCRIPTION = ["*.json", "*.jinja", "*.txt", "*.model", "*.ttf"]
WEIGHTS = ["model*.safetensors"]

DownloadReport = Callable[[int, int], None]
"""Is told the bytes that have arrived, and those that are expected so far."""


def as_folder(model: str) -> Path | None:
    """Return the folder that `model` names, or None if it can only be a Hugging Face id."""
    folder = Path(model).expanduser()
    return folder.resolve() if folder.is_dir() else None


def locate(model: str, weights: bool = True, commit: str = "", on_download: DownloadReport | None = None) -> Path:
    """Return the folder of `model`, which is a folder, or a Hugging Face id with an optional `@revision`.

    A `commit` takes the place of that revision.
    """
    if folder := as_folder(model):
        return folder
    name, _, revision = model.partition("@")
    try:
        path = huggingface_hub.snapshot_download(
            name,
            revision=commit or revision or None,
            allow_patterns=DESCRIPTION + WEIGHTS if weights else DESCRIPTION,
            ignore_patterns=["*/*"],
            tqdm_class=_silent_bar(on_download),
        )
    except HFValidationError:
        raise SetupError(f"{model!r} is neither a folder nor a Hugging Face model id.") from None
    except GatedRepoError:
        raise SetupError(
            f"{name!r} is gated: accept its terms on Hugging Face, and set HF_TOKEN to a token of that account."
        ) from None
    except RepositoryNotFoundError:
        raise SetupError(
            f"{name!r} is not a folder, and Hugging Face shows no such model: the name may be misspelt, or the model "
            "may be private or gated, and then HF_TOKEN must hold a token that can read it."
        ) from None
    except OSError as error:
        cause = " ".join(str(error).partition("\n")[0].split()).rstrip(".")
        raise SetupError(
            f"{model!r} is not a folder, and Hugging Face did not supply it ({cause}); check its spelling and the "
            "network, and for a private or gated model HF_TOKEN."
        ) from None
    return Path(path)


def _silent_bar(on_download: DownloadReport | None) -> type[tqdm]:
    """Make a progress bar that draws nothing and reports bytes, since a bar is the only way that the hub tells them."""

    class SilentBar(tqdm):
        monitor_interval = 0  # Its thread would outlive the bar, in a process that forks decoders.

        def __init__(self, *arguments: Any, **options: Any) -> None:
            self._counts_bytes = options.get("unit") == "B"
            super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            if on_download and self._counts_bytes:
                on_download(int(self.n), int(self.total or 0))

    return SilentBar
