"""An adapter's folder, and the digest of what it holds. Importing this does not load torch."""

import hashlib
from pathlib import Path

from shardline.models.errors import SetupError

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def read_files(folder: str) -> tuple[bytes, bytes, str]:
    """The config, the weights, and the digest of exactly those bytes."""
    try:
        config, weights = (Path(folder, name).read_bytes() for name in (CONFIG, WEIGHTS))
    except OSError as error:
        raise SetupError(f"An adapter is a folder with {CONFIG} and {WEIGHTS}, never a pickle: {error}.") from None
    digest = hashlib.sha256(hashlib.sha256(config).digest())
    digest.update(weights)
    return config, weights, digest.hexdigest()
