"""The `shardline.v1` services."""

from contextlib import aclosing

from shardline.cluster.gateway.access import Access
from shardline.cluster.gateway.admin import Admin
from shardline.cluster.gateway.calls import Context, call, write
from shardline.cluster.gateway.gateway import Gateway, whole
from shardline.protos import admin_pb2, admin_pb2_grpc, inference_pb2_grpc
from shardline.protos import inference_pb2 as pb


class InferenceService(inference_pb2_grpc.InferenceServicer):
    def __init__(self, gateway: Gateway, access: Access) -> None:
        self._gateway, self._access = gateway, access

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        async with call(context, "Generate") as key:
            return await whole(self._gateway.generate(request, self._access.tenant(key)))

    async def GenerateStream(self, request: pb.GenerateRequest, context: Context) -> None:
        async with (
            call(context, "GenerateStream") as key,
            aclosing(self._gateway.generate(request, self._access.tenant(key))) as deltas,
        ):
            async for delta in deltas:
                await write(context, delta)

    async def Transcribe(self, request: pb.TranscribeRequest, context: Context) -> pb.TranscribeResponse:
        async with call(context, "Transcribe") as key:
            return await self._gateway.transcribe(request, self._access.tenant(key))

    async def ListModels(self, request: pb.ListModelsRequest, context: Context) -> pb.ListModelsResponse:
        async with call(context, "ListModels") as key:
            self._access.tenant(key)
            return await self._gateway.list_models()


class AdminService(admin_pb2_grpc.AdminServicer):
    def __init__(self, admin: Admin, access: Access) -> None:
        self._admin, self._access = admin, access

    async def LoadModel(self, request: admin_pb2.LoadModelRequest, context: Context) -> admin_pb2.ModelStatus:
        async with call(context, "LoadModel") as key:
            self._access.require_admin(key)
            return await self._admin.load_model(request)

    async def UnloadModel(
        self, request: admin_pb2.UnloadModelRequest, context: Context
    ) -> admin_pb2.UnloadModelResponse:
        async with call(context, "UnloadModel") as key:
            self._access.require_admin(key)
            return await self._admin.unload_model(request)

    async def ScaleModel(self, request: admin_pb2.ScaleModelRequest, context: Context) -> admin_pb2.ModelStatus:
        async with call(context, "ScaleModel") as key:
            self._access.require_admin(key)
            return await self._admin.scale_model(request)

    async def GetStatus(self, request: admin_pb2.GetStatusRequest, context: Context) -> admin_pb2.GetStatusResponse:
        async with call(context, "GetStatus") as key:
            self._access.require_admin(key)
            return await self._admin.status()
