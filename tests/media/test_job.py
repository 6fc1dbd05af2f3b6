"""What a processed file depends on."""

import json
import shutil

import pytest

from shardline.cluster.config import ClusterConfig
from shardline.cluster.gateway.card import read_card
from shardline.cluster.media.job import Job
from shardline.cluster.media.worker import process, prompter_of
from shardline.models.errors import SetupError
from tests.support.conversations import picture
from tests.support.media_files import image_file


def test_a_checkpoint_that_is_saved_over_gets_its_new_processor(tiny, tmp_path):
    folder = shutil.copytree(tiny("smolvlm"), tmp_path / "tuned")

    def digest_and_tiles():
        job = Job(str(folder), read_card(str(folder)).description, "image", image_file(picture(0)), {})
        return job.digest(), len(process(job, ClusterConfig())[0].pieces)

    digest, tiles = digest_and_tiles()
    settings = json.loads((path := folder / "processor_config.json").read_text())
    settings["image_processor"]["do_image_splitting"] = False
    declared = Job(str(folder), read_card(str(folder)).description, "image", image_file(picture(0)), {})
    path.write_text(json.dumps(settings))
    assert len(process(declared, ClusterConfig())[0].pieces) == tiles
    prompter_of.cache_clear()  # As in a worker that has not met this model before.
    with pytest.raises(SetupError, match=r"processor files in .* have changed"):
        process(declared, ClusterConfig())
    new_digest, new_tiles = digest_and_tiles()
    assert new_digest != digest
    assert new_tiles == 1 < tiles
