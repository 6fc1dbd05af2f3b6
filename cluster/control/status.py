"""The controller's state, as Admin shows it."""

from shardline.cluster.control.deployment import Deployment
from shardline.cluster.control.replica import Replica
from shardline.protos import admin_pb2


def model_status(deployment: Deployment) -> admin_pb2.ModelStatus:
    return admin_pb2.ModelStatus(
        name=deployment.spec.name,
        tp=deployment.spec.tp,
        pp=deployment.spec.pp,
        wanted_replicas=deployment.wanted,
        replicas=[_replica_status(replica) for replica in deployment.replicas.values()],
        restarts=deployment.restarts,
        last_error=deployment.last_error,
        requests=deployment.requests,
        adapters=deployment.spec.lora,
    )


def _replica_status(replica: Replica) -> admin_pb2.ReplicaStatus:
    return admin_pb2.ReplicaStatus(
        id=replica.id,
        state=replica.state,
        detail=replica.phases if replica.state == "starting" else replica.waiting_for,
        tp=replica.spec.tp,
        pp=replica.spec.pp,
        ranks=[admin_pb2.RankStatus(host=place.host, pid=place.pid, device=place.device) for place in replica.places],
        total_blocks=replica.endpoint.limits.blocks - 1 if replica.endpoint else 0,
        summary=replica.endpoint.summary if replica.endpoint else "",
        fallbacks=replica.endpoint.fallbacks if replica.endpoint else (),
        **replica.load._asdict(),
    )
