"""One file to decode and process."""

import hashlib
from dataclasses import dataclass
from typing import Any

from shardline.models.contract.prompt import Modality


@dataclass(frozen=True)
class Job:
    folder: str
    description: str
    """The digest of the folder's small files, as the gateway read them."""
    modality: Modality
    data: bytes
    options: dict[str, Any]
    tenant: bytes = b""
    in_clips: bool = False
    """Whether a long sound becomes several items, each short enough to transcribe."""
    priority: int = 0

    def digest(self) -> bytes:
        """Names everything that the result depends on."""
        facts = self.folder, self.description, self.modality, sorted(self.options.items()), self.tenant, self.in_clips
        digest = hashlib.sha256(hashlib.sha256(repr(facts).encode()).digest())
        digest.update(self.data)
        return digest.digest()
