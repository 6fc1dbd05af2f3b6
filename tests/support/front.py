"""A real gateway with all its protocols, in front of a stand-in for the replica."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager, closing
from types import SimpleNamespace

import aiohttp
import grpc

from shardline import AsyncClient
from shardline.cluster.config import ClusterConfig, ModelSpec, ServerSettings
from shardline.cluster.control.messages import Routing
from shardline.cluster.gateway.directory import Directory
from shardline.cluster.gateway.gateway import Gateway
from shardline.cluster.gateway.listener import Listener
from shardline.cluster.gateway.services import AdminService, InferenceService
from shardline.cluster.media.cache import MediaCache
from shardline.cluster.media.worker import process
from shardline.cluster.protocols.http import HttpListener
from shardline.cluster.protocols.kserve import KServeService
from shardline.cluster.protocols.openai import OpenAiApi
from shardline.cluster.protocols.readers import Readers
from shardline.protos import admin_pb2_grpc, inference_pb2_grpc
from shardline.protos import kserve_pb2 as kserve


@asynccontextmanager
async def front_of(folder, replica, config=None, keys=(), decode=process, **spec):
    """Serves the model "m". On leaving the block, all that its requests held must come free."""
    config, settings = config or ClusterConfig(), ServerSettings(port=0, api_keys=keys, drain_seconds=0)
    directory = Directory()
    await replica.start()
    directory.update({"m": Routing(ModelSpec(model=str(folder), name="m", **spec), {"only": replica.endpoint})})
    listener, http = Listener(settings, config.limits), HttpListener(settings, 0, config.limits)
    pool, access = SimpleNamespace(run=lambda job: asyncio.to_thread(decode, job, config)), listener.access
    core = Gateway(directory, MediaCache(pool, 2**30), config, listener.budget)
    inference_pb2_grpc.add_InferenceServicer_to_server(InferenceService(core, access), listener.server)
    admin_pb2_grpc.add_AdminServicer_to_server(AdminService(None, access), listener.server)
    KServeService(core, access, lambda: True).add_to(listener.server)
    async with AsyncExitStack() as stack:
        await http.start(lambda: True, None, OpenAiApi(core, access, stack.enter_context(closing(Readers()))).routes())
        await listener.start(set())
        stack.push_async_callback(listener.server.stop, 0)
        stack.push_async_callback(http.stop)
        clients = {key: await stack.enter_async_context(AsyncClient(listener.address, api_key=key)) for key in keys}
        yield SimpleNamespace(
            address=listener.address,
            url=http.url,
            budget=listener.budget,
            gateway=core,
            access=access,
            served=directory.models["m"],
            client=await stack.enter_async_context(AsyncClient(listener.address)),
            clients=clients,
            channel=await stack.enter_async_context(grpc.aio.insecure_channel(listener.address)),
            session=await stack.enter_async_context(aiohttp.ClientSession(http.url)),
        )
        await eventually(lambda: listener.budget.free == config.limits.held_bytes)


async def eventually(condition, seconds=60):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.01)


def infer_request(strings, streams=False, **parameters):
    """A KServe request with these inputs of one string each, and these whole numbers as its parameters."""
    inputs = [{"name": name, "datatype": "BYTES", "contents": {"bytes_contents": [v]}} for name, v in strings.items()]
    inputs.append({"name": "stream", "datatype": "BOOL", "contents": {"bool_contents": [streams]}})
    numbers = {name: {"int64_param": value} for name, value in parameters.items()}
    return kserve.ModelInferRequest(id="an-id", inputs=inputs, parameters=numbers).SerializeToString()
