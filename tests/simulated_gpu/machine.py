"""What the simulated machine is like. Importing this imports no torch."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

VARIABLE = "SIMULATED_GPU_MACHINE"
ROOT = Path(__file__).parents[2]


@dataclass(frozen=True, kw_only=True)
class Machine:
    gpus: int = 1
    sm: int = 90
    memory_bytes: int = 2 * 2**30
    nvlink: bool = True
    gemv_milliseconds: tuple[float, ...] = (0.5,)
    """What timing `gemv` gives on each GPU in turn, where cuBLAS takes 1."""
    fault: str = ""
    """The name of a function in `faults`, to plant as a rank starts."""
    faulty_gpu: int = 0
    allows_syncs: bool = False
    """Whether a step may wait for the device, as the plain kernels and gloo do."""
    packages: tuple[str, ...] | None = None
    """If set, the only distributions that can be imported."""

    def save(self, path):
        """Describe the machine to the ranks that start from now on."""
        Path(path).write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls):
        return cls(**json.loads(Path(os.environ[VARIABLE]).read_text()))

    def environment(self, path):
        """Save the machine in a file, and return the variables that put a new process and its children on it."""
        self.save(path)
        search_path = [Path(__file__).with_name("site"), ROOT / "src", ROOT, *filter(None, [os.getenv("PYTHONPATH")])]
        return {
            VARIABLE: str(path),
            "PYTHONPATH": os.pathsep.join(map(str, search_path)),
            # Ray takes any names. CUDA knows none of these, so a real card stays out of the simulation.
            "CUDA_VISIBLE_DEVICES": ",".join(f"simulated-{index}" for index in range(self.gpus)),
            "RAY_OVERRIDE_RESOURCES": json.dumps({"GPU": self.gpus}),
            # Made-up timings must not land among a real card's.
            "TRITON_CACHE_DIR": str(Path(path).with_name("triton-cache")),
            "OMP_NUM_THREADS": "1",
        }
