"""How often the default settings and int8 pick float32's next token, on 50 prompts about photographs."""

import tempfile
from pathlib import Path

from shardline.models.loading.hub import locate
from tests.support.agreement import agreement, float32_answers, one_tile, photo_prompts

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder = one_tile(locate("HuggingFaceTB/SmolVLM-256M-Instruct"), Path(scratch))
        prompts = photo_prompts(folder, 50)
        truths = float32_answers(folder, prompts, 64)
        print(sum(map(len, truths)), "positions")
        for settings in ({"tp": 1}, {"tp": 2}, {"tp": 1, "quantize": "int8"}, {"tp": 2, "quantize": "int8"}):
            print(settings, f"{agreement(folder, prompts, truths, **settings):.2%}", flush=True)
