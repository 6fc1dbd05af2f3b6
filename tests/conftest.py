import os
from functools import cache

import pytest
import transformers

from shardline.models.loading.hub import locate
from tests.families import SUBJECTS

# The tests expect CPUs, and would otherwise take the GPUs of a machine that has some. `make gpu-check` tests those.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
transformers.logging.disable_progress_bar()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a family's tiny checkpoint, by the family's name."""
    root = tmp_path_factory.mktemp("checkpoints")
    return cache(lambda family: SUBJECTS[family].write(root / family))


@pytest.fixture(scope="session")
def smolvlm():
    return locate("HuggingFaceTB/SmolVLM-256M-Instruct")
