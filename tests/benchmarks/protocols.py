"""`decode` and `caption` through native gRPC, OpenAI HTTP and KServe, in turns on one server."""

import asyncio
import base64
import json
import re
import statistics
import tempfile
from collections import defaultdict
from contextlib import asynccontextmanager
from pathlib import Path

import grpc

from shardline.cluster.bench import driver, targets, workloads
from shardline.models.loading.hub import locate
from shardline.protos import kserve_pb2 as pb
from tests.support.agreement import one_tile
from tests.support.serving import Serving

ROUNDS = 2


@asynccontextmanager
async def kserve(address, model):
    async def stream(messages, tokens):
        *images, text = messages[0]["content"]
        sampling = json.dumps({"max_tokens": tokens, "temperature": 0, "ignore_eos": True})
        strings = {"text_input": [text.encode()], "sampling_parameters": [sampling.encode()]}
        strings |= {"image": [base64.b64encode(each["image"]) for each in images]} if images else {}
        inputs = [
            pb.Tensor(name=name, datatype="BYTES", shape=[len(values)], contents={"bytes_contents": values})
            for name, values in strings.items()
        ]
        inputs.append(pb.Tensor(name="stream", datatype="BOOL", shape=[1], contents={"bool_contents": [True]}))
        async for response in call([pb.ModelInferRequest(model_name=model, inputs=inputs)]):
            assert not response.error_message, response.error_message
        yield tokens  # KServe reports no token ids, and ignore_eos fixes their number.

    async with grpc.aio.insecure_channel(address) as channel:
        codecs = pb.ModelInferRequest.SerializeToString, pb.ModelStreamInferResponse.FromString
        call = channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer", *codecs)
        yield stream


async def compare(address, url, model):
    inputs, rates = workloads.Inputs(0), defaultdict(list)
    async with (
        targets.grpc(address=address) as native,
        targets.openai(url, model) as http,
        kserve(address, model) as v2,
    ):
        await driver.measure(native, workloads.build("decode", inputs))
        for name in ["decode", "caption"] * ROUNDS:
            for protocol, target in {"gRPC": native, "OpenAI": http, "KServe": v2}.items():
                rates[name, protocol].append(
                    (await driver.measure(target, workloads.build(name, inputs))).tokens_per_second
                )
    for (name, protocol), each in rates.items():
        ratio = statistics.median(ours / theirs for ours, theirs in zip(each, rates[name, "gRPC"], strict=True))
        print(f"{name} {protocol}: {statistics.median(each):.0f} tokens/s, {ratio:.0%} of gRPC")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as model, tempfile.TemporaryDirectory() as logs:
        folder = one_tile(locate("HuggingFaceTB/SmolVLM-256M-Instruct"), Path(model))
        with Serving(logs, folder, "--http-port", 0) as server:
            url = re.search(r"http://[\d.:]+", server.log.read_text())[0]
            asyncio.run(compare(server.address, f"{url}/v1", str(folder)))
