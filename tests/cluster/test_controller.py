"""The controller's decisions, with neither Ray nor ranks."""

import asyncio
from dataclasses import replace

import pytest
import ray

from shardline.cluster.config import ModelSpec
from shardline.cluster.control import controller, deployment, store
from shardline.cluster.control.replica import Replica
from shardline.models.contract.prompt import Adapter
from shardline.models.errors import SetupError

SPEC = ModelSpec(model="base")
ADAPTER = Adapter("/folder", "digest")
BROKEN_TP = 3


@pytest.fixture(autouse=True)
def nodes(monkeypatch):
    """Each node's resources. A replica is ready as soon as some node has the kind that it asks for."""
    resources = [{}]

    async def start(replica, threads, on_wait):
        await eventually(lambda: any(replica.demand.resource in each for each in resources))
        await asyncio.sleep(0.02)
        if replica.spec.tp == BROKEN_TP:
            raise SetupError("out of memory")
        replica.state = "ready"

    monkeypatch.setattr(Replica, "start", start)
    monkeypatch.setattr(Replica, "watch", lambda *_: asyncio.Event().wait())
    monkeypatch.setattr(Replica, "stop", lambda _: asyncio.sleep(0))
    monkeypatch.setattr(ray, "nodes", lambda: [{"Alive": True, "Resources": each} for each in resources])
    monkeypatch.setattr(ray.util, "placement_group_table", dict)
    monkeypatch.setattr(store, "restore", store.State)
    monkeypatch.setattr(store, "save", lambda state: None)
    monkeypatch.setattr(controller, "TICK_SECONDS", 0.01)
    monkeypatch.setattr(deployment, "HANDOVER_SECONDS", 0)
    return resources


async def eventually(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.005)


def test_auto_takes_gpus_whenever_they_join_and_cpu_does_not(nodes):
    async def scenario():
        control = controller.Controller(can_grow=True)

        async def runs(name, *wanted):
            replicas = control._deployments[name].replicas
            await eventually(lambda: [(each.demand.resource, each.state) for each in replicas.values()] == [wanted])

        await control.apply((SPEC, ModelSpec(model="pinned", device="cpu")))
        await runs("base", "CPU", "placing")
        nodes.append({"CPU": 8, "GPU": 1})
        await runs("base", "GPU", "ready")

        nodes[1:] = [{"CPU": 8}]
        await control.load(ModelSpec(model="early"))
        await runs("early", "CPU", "ready")
        nodes.append({"CPU": 8, "GPU": 1})
        await runs("early", "GPU", "ready")
        await runs("pinned", "CPU", "ready")

    asyncio.run(scenario())


@pytest.mark.parametrize("adapter_first", [True, False])
@pytest.mark.parametrize(("change", "result"), [({"tp": 2}, 2), ({"tp": BROKEN_TP}, 1)])
def test_adapters_and_shapes_change_at_once_and_neither_is_lost(nodes, adapter_first, change, result):
    async def scenario():
        nodes.append({"CPU": 8})
        control = controller.Controller(can_grow=False)
        await control.load(SPEC.with_adapter("old", ADAPTER))
        adapters = [control.set_adapter("base", "new", ADAPTER), control.set_adapter("base", "old", None)]
        calls = [control.scale("base", change), *adapters]
        outcomes = await asyncio.gather(*calls[:: -1 if adapter_first else 1], return_exceptions=True)
        assert [str(each) for each in outcomes if isinstance(each, Exception)] == ["out of memory"] * (result == 1)
        (status,) = await control.status()
        assert (status.tp, dict(status.adapters)) == (result, {"new": "/folder"})

    asyncio.run(scenario())


def test_a_name_has_one_owner_and_scaling_revives_nothing(nodes):
    async def scenario():
        nodes.append({"CPU": 8})
        control = controller.Controller(can_grow=False)
        await control.apply((SPEC, ModelSpec(model="other")))
        with pytest.raises(SetupError, match="'other' is taken"):
            await control.set_adapter("base", "other", ADAPTER)
        with pytest.raises(SetupError, match="serves another checkpoint"):
            await control.load(ModelSpec(model="third", name="other"))
        await control.unload("other")
        with pytest.raises(SetupError, match="has been unloaded"):
            await control.scale("other", {"replicas": 2})

    asyncio.run(scenario())


def test_a_replica_waits_for_room_that_ray_has_not_yet_reported_free(nodes, monkeypatch):
    async def start(replica, threads, on_wait):
        """Ask as a replica does that Ray has not placed, until Ray's count has caught up."""
        for _ in range(10):
            on_wait(replica.demand)
            await asyncio.sleep(0.005)
        replica.state = "ready"

    monkeypatch.setattr(Replica, "start", start)
    monkeypatch.setattr(ray, "available_resources", lambda: {"CPU": 0.99})

    async def scenario():
        nodes.append({"CPU": 2})
        control = controller.Controller(can_grow=False)
        await control.load(ModelSpec(model="small"))
        wide = ModelSpec(model="wide", cores_per_rank=1)
        (first,) = (await control.load(wide)).replicas
        (second,) = (await control.load(replace(wide, max_batch=3))).replicas
        assert second.id != first.id
        with pytest.raises(SetupError, match=r"needs 1 CPU core\(s\), and the cluster has 2, of which 0.99 are free"):
            await control.load(replace(wide, name="other"))
        # The room of a model that is being unloaded is waited for too.
        await asyncio.gather(control.unload("wide"), control.load(replace(wide, name="other")))

    asyncio.run(scenario())
