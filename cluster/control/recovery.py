"""A gateway's copy of what is declared, which brings the models back after the loss of an external Ray head."""

import hashlib
import json
import logging
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from shardline.cluster.config import ModelSpec
from shardline.models.errors import SetupError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Declarations:
    configured: tuple[ModelSpec, ...]
    """The models in the config that the gateway started with."""
    declared: tuple[ModelSpec, ...]
    """The models as they were last served, with what Admin had changed."""


class RecoveryFile:
    """It exists while a gateway runs, and stays behind unless that stops in good order beside a living controller."""

    def __init__(self, ray_address: str, configured: tuple[ModelSpec, ...]) -> None:
        state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
        self._path = state / "shardline" / f"declared-{hashlib.sha256(ray_address.encode()).hexdigest()[:16]}.json"
        self._configured = configured
        self._saved: Declarations | None = None

    def read(self) -> Declarations | None:
        from shardline.cluster.config_file import validated

        try:
            return validated(Declarations, json.loads(self._path.read_bytes()))
        except FileNotFoundError:
            return None
        except (OSError, ValueError, SetupError) as error:
            log.warning("The earlier declarations in %s cannot be read: %s", self._path, error)
            return None

    def save(self, declared: Iterable[ModelSpec]) -> None:
        declarations = Declarations(self._configured, tuple(declared))
        if declarations == self._saved:
            return
        self._saved, draft = declarations, self._path.with_suffix(f".{os.getpid()}")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps(asdict(declarations)))
            draft.replace(self._path)
        except OSError as error:
            log.warning("Changes made through Admin will not outlive the Ray head: %s", error)

    def remove(self) -> None:
        if self._path.exists():
            self._path.unlink(missing_ok=True)
