"""Python runs this as it starts. The simulation waits for the import of a shard, so that other processes stay light."""

import sys

from tests.simulated_gpu.machine import Machine
from tests.simulated_gpu.packages import hide_all_but


class InstallBeforeShard:
    def find_spec(self, name, path, target=None):
        if name == "shardline.workers.shard":
            from tests.simulated_gpu.install import install

            install()


sys.meta_path.insert(0, InstallBeforeShard())
if packages := Machine.load().packages:
    hide_all_but(packages)
