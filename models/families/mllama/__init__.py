"""Mllama (Llama 3.2 Vision): an image is one token, and layers between Llama's read its tiles by cross-attention."""

from shardline.models.families.mllama.model import Mllama
from shardline.models.families.mllama.prompter import MllamaPrompter
from shardline.models.registry import Family

FAMILY = Family(MllamaPrompter, Mllama)
