"""HyperCLOVAX-SEED-Vision v1: tiles or frames through SigLIP and a projector, and a Llama decoder."""

from shardline.models.families.hyperclovax.config import read_config
from shardline.models.families.hyperclovax.model import HyperCLOVAX
from shardline.models.families.hyperclovax.prompter import HyperCLOVAXPrompter
from shardline.models.registry import Family

FAMILY = Family(HyperCLOVAXPrompter, HyperCLOVAX, read_config)
