"""The longest that a stream pauses when a rank is killed or frozen, with a second replica up."""

import os
import signal
import tempfile
from pathlib import Path

from tests.families import SUBJECTS
from tests.support.known import known_answers
from tests.support.serving import Serving, Traffic, until

FAULTS = {
    "rank 0 killed": (0, signal.SIGKILL),
    "rank 1 killed": (1, signal.SIGKILL),
    "rank 1 frozen": (1, signal.SIGSTOP),
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder = SUBJECTS["llava"].write(Path(scratch, "llava"))
        known = known_answers(folder, count=8, tokens=120)
        with Serving(scratch, folder, "--tp", 2, "--replicas", 2, "--dtype", "float32") as server:
            for name, (rank, fault) in FAULTS.items():
                until(lambda: len(server.ready(str(folder))) == 2)
                with Traffic(server.client, known, clients=8) as traffic:
                    victim = until(lambda: [each for each in server.ready(str(folder)) if each.running])[0]
                    os.kill(victim.ranks[rank].pid, fault)
                    until(lambda gone=victim.id: gone not in [each.id for each in server.ready(str(folder))])
                    traffic.flow()
                print(f"{name}: {traffic.longest_pause:.2f} s")
