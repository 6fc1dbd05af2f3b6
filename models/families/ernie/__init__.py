"""ERNIE 4.5 VL: a variable-resolution tower, and a decoder with separate experts for text and for vision."""

from shardline.models.families.ernie.config import read_config
from shardline.models.families.ernie.model import Ernie
from shardline.models.families.ernie.prompter import ErniePrompter
from shardline.models.registry import Family

FAMILY = Family(ErniePrompter, Ernie, read_config)
