"""Checks declarations that come from outside, by name and type."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from shardline.cluster.config import ClusterConfig
from shardline.models.errors import SetupError, one_line

T = TypeVar("T")


def read_config(path: Path) -> ClusterConfig:
    """The folders of models and adapters are relative to the file."""
    try:
        config = validated(ClusterConfig, YAML(typ="safe").load(path))
    except (OSError, YAMLError, SetupError) as error:
        raise SetupError(f"{path}: {one_line(error)}") from None
    return replace(config, models=tuple(spec.anchored(path.parent) for spec in config.models))


def validated(kind: type[T], values: Any) -> T:
    try:
        # By way of JSON, where strict mode still takes an object for a dataclass and an array for a tuple.
        return TypeAdapter(kind).validate_json(json.dumps(values, default=str), strict=True)
    except ValidationError as error:
        problems = [
            f"{'.'.join(map(str, each['loc'])) or 'the top level'}: "
            + ("unknown key" if each["type"] == "unexpected_keyword_argument" else each["msg"])
            for each in error.errors()
        ]
        raise SetupError("; ".join(problems) + ".") from None
