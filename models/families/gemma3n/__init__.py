"""Gemma 3n: images and audio, into a decoder whose last layers reuse the keys and values of earlier ones."""

from shardline.models.families.gemma3n.config import read_config
from shardline.models.families.gemma3n.model import Gemma3n
from shardline.models.families.gemma3n.prompter import Gemma3nPrompter
from shardline.models.registry import Family

FAMILY = Family(Gemma3nPrompter, Gemma3n, read_config)
