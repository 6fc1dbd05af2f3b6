"""The same work in transformers: eager, and with a static cache, for which `generate` compiles the decode step."""

import time
from statistics import median

import torch
import transformers as hf

from tests.gpu_check.job import Row
from tests.gpu_check.models import conversation_of, llava_folder, workloads
from tests.support.subject import content


def measure(job):
    with llava_folder(job) as folder:
        processor, config = hf.AutoProcessor.from_pretrained(folder), hf.AutoConfig.from_pretrained(folder)
    # The simulation cannot imitate the compiled code that transformers runs on a GPU.
    with torch.device("cpu" if job.is_simulated else "cuda"):
        model = hf.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).eval()
    _, single, many = workloads(job)

    def inputs_of(requests):
        chats = [
            [{"role": role, "content": list(map(content, parts))} for role, parts in conversation_of(messages)]
            for messages in requests
        ]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return processor.apply_chat_template(chats, **options).to(model.device, model.dtype)

    def seconds(inputs, tokens, cache):
        began = time.perf_counter()
        options = {"max_new_tokens": tokens, "do_sample": False, "eos_token_id": None, "cache_implementation": cache}
        assert len(model.generate(**inputs, **options)[0].tolist()) == inputs["input_ids"].shape[1] + tokens
        return time.perf_counter() - began

    one, batch = inputs_of(single.clients[0][:1]), inputs_of(client[0] for client in many.clients)
    # Compiling takes long, so what does not need it comes first.
    for cache, way in ((None, "eager"), ("static", "compiled")):
        with job.row("transformers: one stream") as row:
            seconds(one, single.tokens if cache else 4, cache)
            whole = seconds(one, single.tokens, cache)
            first = median(seconds(one, 1, cache) for _ in range(3))
            row.measured((single.tokens - 1) / (whole - first), f"tokens/s, {way}")
            if not cache:
                job.report(Row("transformers: first token").measured(1000 * first, "ms, from a processed image"))
        with job.row("transformers: many clients") as row:
            seconds(batch, many.tokens if cache else 2, cache)
            row.measured(len(many.clients) / seconds(batch, many.tokens, cache), f"requests/s, one batch, {way}")
