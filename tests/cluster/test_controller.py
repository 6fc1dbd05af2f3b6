"""The controller's decisions, with neither Ray nor ranks."""

import asyncio
from dataclasses import replace

import pytest
import ray

from shardline.cluster.config import ModelSpec
from shardline.cluster.control import controller, deployment, status, store
from shardline.cluster.control.messages import Endpoint
from shardline.cluster.control.recovery import Declarations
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
        (model,) = await control.status()
        assert (model.tp, dict(model.adapters)) == (result, {"new": "/folder"})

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
        with pytest.raises(SetupError, match="Ray has not placed the replica in 5 s"):
            await control.load(ModelSpec(model="stuck", start_stall_seconds=5))
        # The room of a model that is being unloaded is waited for too.
        await asyncio.gather(control.unload("wide"), control.load(replace(wide, name="other")))

    asyncio.run(scenario())


def test_a_change_that_is_overtaken_says_so_and_one_that_is_built_on_does_not(nodes):
    async def scenario():
        nodes.append({"CPU": 8})
        control = controller.Controller(can_grow=False)
        await control.load(SPEC)
        changes = [control.scale("base", change) for change in ({"tp": 2}, {"replicas": 2}, {"tp": 4})]
        overtaken, *statuses = await asyncio.gather(*changes, return_exceptions=True)
        assert "overtook" in str(overtaken)
        assert [(each.tp, len(each.replicas)) for each in statuses] == [(4, 2)] * 2

    asyncio.run(scenario())


def test_autoscaling_outlives_an_error_which_reaches_the_journal(nodes, monkeypatch):
    async def scenario():
        nodes.append({"CPU": 8})
        control = controller.Controller(can_grow=False)
        await control.load(replace(SPEC, max_replicas=2, requests_per_replica=1))
        seen = await control.journal_end()
        with monkeypatch.context() as broken:
            broken.setattr(ray, "nodes", lambda: 1 / 0)
            assert "ZeroDivisionError" in (await control.journal(seen))[0].text
        _, table = await control.watch("")
        await control.report("gateway", {table["base"].serving: 5})
        await eventually(lambda: len(control._deployments["base"].replicas) == 2)

    asyncio.run(scenario())


def test_a_config_that_is_applied_again_keeps_the_version_and_a_new_cluster_recovers_the_last(nodes):
    async def declared(control):
        return {name: (each.spec.version, each.spec.tp) for name, each in (await control.watch(""))[1].items()}

    async def scenario():
        nodes.append({"CPU": 8})
        first, second = replace(SPEC, version="1"), replace(SPEC, version="2")
        recovered = Declarations(configured=(first,), declared=(replace(first, tp=2), ModelSpec(model="loaded")))
        control = controller.Controller(can_grow=True)
        await control.apply((second,), recovered)
        assert await declared(control) == {"base": ("1", 2), "loaded": ("", 1)}
        await control.unload("loaded")
        await control.apply((second,), recovered)
        assert await declared(control) == {"base": ("1", 2)}

    asyncio.run(scenario())


def test_without_room_for_both_versions_the_old_one_finishes_its_streams_first(nodes, monkeypatch):
    async def start(replica, threads, on_wait):
        while any(each.endpoint for each in control._deployments["base"].replicas.values()):
            on_wait(replica.demand)
            await asyncio.sleep(0.005)
        replica.state, replica.endpoint = "ready", Endpoint(None, None, replica.spec.version)

    async def scenario():
        nonlocal control
        nodes.append({"CPU": 1})
        control = controller.Controller(can_grow=False)
        await control.apply((replace(SPEC, version="old", cores_per_rank=1),))
        deployment = control._deployments["base"]
        await eventually(lambda: deployment.is_settled)
        old = deployment.routing.serving
        await control.report("gateway", {old: 1})
        await eventually(lambda: deployment.requests)

        loading = asyncio.create_task(control.load(replace(deployment.spec, version="new")))
        await eventually(lambda: deployment.routing.version == "new")
        await asyncio.sleep(0.1)
        assert [each.state for each in deployment.replicas.values()] == ["draining", "placing"]
        assert [each.version for each in deployment.routing.endpoints.values()] == ["old"]
        await control.report("gateway", {deployment.routing.serving: 0})
        assert [each.state for each in (await loading).replicas] == ["ready"]

    control = None
    monkeypatch.setattr(Replica, "start", start)
    monkeypatch.setattr(status, "_replica_status", lambda replica: {"state": replica.state})
    asyncio.run(scenario())
