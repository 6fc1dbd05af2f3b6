"""A model's version: the commit of a Hugging Face model, or a fingerprint of a folder's files.

It is fixed when the model is declared, and whoever reads the files later checks it, so that two versions never mix.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

from shardline.models.errors import SetupError
from shardline.models.loading.hub import DownloadReport, as_folder, locate
from shardline.models.loading.weight_files import weight_files

DESCRIPTION = (
    "config.json",
    "*_config.json",
    "tokenizer*",
    "*.model",
    "vocab.*",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "*.ttf",
)
"""The small files that a model, its tokenizer and its processor are built from. A trainer's logs are not among them."""
WHOLE_FILE_BYTES = 64 * 2**20
SAMPLE_BYTES, EVEN_SAMPLES = 8192, 256
DIGITS = 12


def pin(model: str, with_weights: bool = True) -> tuple[Path, str]:
    """Return the folder of a model's small files, and the version that the model has now."""
    folder = locate(model, weights=False)
    if not as_folder(model):
        return folder, folder.name  # The hub's cache names each snapshot after its commit.
    return folder, f"{description_digest(folder)}-{_weights_digest(folder) if with_weights else 'unread'}"


def locate_version(model: str, version: str, weights: bool, on_download: DownloadReport | None = None) -> Path:
    """Return the folder of one version of a model, or raise SetupError if that folder now holds another.

    Without `weights`, only the small files are fetched and checked. An empty version means whichever is there.
    """
    if not (folder := as_folder(model)):
        return locate(model, weights, commit=version, on_download=on_download)
    description, _, weights_digest = version.partition("-")
    if version:
        require_description(folder, description)
    if version and weights and _weights_digest(folder) != weights_digest:
        raise _changed("weights", folder)
    return folder


def require_description(folder: Path, digest: str) -> None:
    """Raise SetupError unless a folder's small files still have this digest."""
    if description_digest(folder) != digest:
        raise _changed("config, tokenizer or processor files", folder)


def description_digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted({path for pattern in DESCRIPTION for path in folder.glob(pattern) if path.is_file()}):
        digest.update(os.fsencode(path.name) + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:DIGITS]


@contextlib.contextmanager
def unchanged(folder: Path) -> Iterator[None]:
    """Raise SetupError if a weight file is written to while the block reads it. Others may be downloaded meanwhile."""

    def stamps() -> set[tuple[int, ...]]:
        return {(each.st_ino, each.st_size, each.st_mtime_ns) for each in map(os.stat, folder.glob("*.safetensors"))}

    before = stamps()
    yield
    if not before <= stamps():
        raise _changed("weights", folder)


def _changed(what: str, folder: Path) -> SetupError:
    return SetupError(
        f"The {what} in {folder} have changed since the model was declared; put them back, or serve the new ones with "
        "`shardline load`."
    )


def _weights_digest(folder: Path) -> str:
    try:
        with ThreadPoolExecutor() as readers:
            digests = list(readers.map(_file_digest, weight_files(folder)))
    except OSError as error:
        raise SetupError(f"The weights in {folder} cannot be read: {error}.") from None
    return hashlib.sha256(b"".join(digests)).hexdigest()[:DIGITS]


def _file_digest(path: Path) -> bytes:
    """Hash a small file whole, and a large one in samples, since reading all of every shard would take minutes.

    It depends on the contents alone, so that the copies of a folder on several nodes agree.
    """
    size = path.stat().st_size
    with path.open("rb") as file:
        if size <= WHOLE_FILE_BYTES:
            return hashlib.file_digest(file, "sha256").digest()
        digest = hashlib.sha256(str(size).encode())
        for middle in sorted({*range(0, size, size // EVEN_SAMPLES), size, *_tensor_starts(file, size)}):
            digest.update(os.pread(file.fileno(), SAMPLE_BYTES, max(0, middle - SAMPLE_BYTES // 2)))
        return digest.digest()


def _tensor_starts(file: BinaryIO, size: int) -> list[int]:
    """Return where each tensor of a safetensors file begins, so that the samples hold both ends of every one."""
    length = int.from_bytes(file.read(8), "little")
    try:
        header = json.loads(file.read(min(length, WHOLE_FILE_BYTES)))
        header.pop("__metadata__", None)
        return [min(size, 8 + length + int(entry["data_offsets"][0])) for entry in header.values()]
    except (AttributeError, LookupError, TypeError, ValueError):
        return []  # The loader says what is wrong with the file.
