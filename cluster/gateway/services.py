"""The `shardline.v1` services. The listener's interceptor has checked each call's key before it gets here."""

from contextlib import aclosing

from shardline.cluster.gateway.access import Access
from shardline.cluster.gateway.admin import Admin
from shardline.cluster.gateway.calls import Context, authorization
from shardline.cluster.gateway.gateway import Gateway, whole
from shardline.cluster.gateway.sending import Sender
from shardline.protos import admin_pb2, admin_pb2_grpc, inference_pb2_grpc
from shardline.protos import inference_pb2 as pb


class InferenceService(inference_pb2_grpc.InferenceServicer):
    def __init__(self, gateway: Gateway, access: Access) -> None:
        self._gateway, self._access = gateway, access

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        return await whole(self._gateway.generate(request, self._tenant(context)))

    async def GenerateStream(self, request: pb.GenerateRequest, context: Context) -> None:
        sender = Sender(context, self._gateway.config.limits.unread_seconds)
        async with aclosing(self._gateway.generate(request, self._tenant(context))) as deltas:
            async for delta in deltas:
                await sender.send(delta)

    async def Transcribe(self, request: pb.TranscribeRequest, context: Context) -> pb.TranscribeResponse:
        return await self._gateway.transcribe(request, self._tenant(context))

    async def ListModels(self, request: pb.ListModelsRequest, context: Context) -> pb.ListModelsResponse:
        return await self._gateway.list_models()

    def _tenant(self, context: Context) -> bytes:
        return self._access.tenant(authorization(context))


class AdminService(admin_pb2_grpc.AdminServicer):
    """It checks the admin key again, so that it is safe on any server."""

    def __init__(self, admin: Admin, access: Access) -> None:
        self._admin, self._access = admin, access

    async def LoadModel(self, request: admin_pb2.LoadModelRequest, context: Context) -> admin_pb2.ModelStatus:
        return await self._admin_for(context).load_model(request)

    async def UnloadModel(
        self, request: admin_pb2.UnloadModelRequest, context: Context
    ) -> admin_pb2.UnloadModelResponse:
        return await self._admin_for(context).unload_model(request)

    async def ScaleModel(self, request: admin_pb2.ScaleModelRequest, context: Context) -> admin_pb2.ModelStatus:
        return await self._admin_for(context).scale_model(request)

    async def GetStatus(self, request: admin_pb2.GetStatusRequest, context: Context) -> admin_pb2.GetStatusResponse:
        return await self._admin_for(context).status()

    def _admin_for(self, context: Context) -> Admin:
        self._access.require_admin(authorization(context))
        return self._admin
