"""The last of what a rank printed, which is where its traceback and NCCL's or a compiler's complaints are."""

import contextlib
import os
import re
from collections.abc import Sequence

from ray._private.worker import global_worker

READ_BYTES = 2**16
TAIL_CHARACTERS = 3000
"""Of each of a rank's two streams. Both must fit in a gRPC status."""
NOISE = re.compile(r"^(:\w+:|Extension modules: ).*\n", re.MULTILINE)
"""Ray's markers of which actor a file belongs to, and the list of modules that Python prints as it crashes."""


def own_output_files() -> tuple[str, ...]:
    """Return the files that Ray sends this worker's standard output and error to."""
    return global_worker.get_out_file_path(), global_worker.get_err_file_path()


def read_output(files: Sequence[str]) -> str:
    """Return the ends of a rank's files. This runs as a task on the rank's node, since the rank may be dead."""
    tails = []
    for path in files:
        with contextlib.suppress(OSError), open(path, "rb") as file:
            file.seek(max(0, os.path.getsize(path) - READ_BYTES))
            text = NOISE.sub("", file.read(READ_BYTES).decode("ascii", "ignore"))
            tails.append(text[-TAIL_CHARACTERS:].partition("\n")[2] if len(text) > TAIL_CHARACTERS else text)
    return "".join(tails).strip()
