"""The parts of the GPU path that a CPU can run: padded decode steps, their buffers, uploads and memory sizing."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from shardline.models.errors import SetupError
from shardline.models.loading.precision import choose_precision
from shardline.models.registry import load_prompter
from shardline.workers.execution import memory
from shardline.workers.execution.graphs import DecodeGraphs, batch_sizes
from shardline.workers.execution.staging import copy_together
from shardline.workers.local import local_engine
from shardline.workers.requests import Request, Sampling
from shardline.workers.settings import EngineSettings
from tests.families import SUBJECTS
from tests.support.conversations import build_prompt
from tests.support.replay import record

GIB = 2**30


def settings_for(folder, **more):
    return EngineSettings(model=str(folder), dtype="float32", cache_tokens=8192, max_batch=5, step_tokens=61, **more)


def answers(engine, folder, family):
    """Requests of different lengths, more than fit at once, so that the batch grows and shrinks."""
    prompter = load_prompter(folder)
    prompts = [build_prompt(prompter, each) for each in SUBJECTS[family].conversations().values()]
    requests = [
        Request(index, prompt, Sampling(max_tokens=tokens, logprobs=0, temperature=index % 2, seed=index))
        for index, (prompt, tokens) in enumerate(zip(prompts[::-1] + prompts[:4], range(24, 0, -2), strict=False))
    ]
    # Text comes last and alone, after steps that had cross-attention.
    outputs = [
        *engine.generate(requests).values(),
        *engine.generate([Request(0, prompts[0], Sampling(max_tokens=3))]).values(),
    ]
    return [(each.token, each.logprobs and each.logprobs.chosen) for answer in outputs for each in answer]


def assert_graphs_change_nothing(family, folder, **more):
    with local_engine(settings_for(folder)) as engine:
        expected = answers(engine, folder, family)
    with (
        local_engine(settings_for(folder, **more), record=record) as engine,
        mock.patch.object(DecodeGraphs, "run", autospec=True, side_effect=DecodeGraphs.run) as run,
    ):
        engine.depth = 2
        ours = answers(engine, folder, family)
    assert ours == [(token, pytest.approx(logprob, abs=1e-3)) for token, logprob in expected]
    steps = [call.args[1] for call in run.call_args_list]
    assert "pp" in more or 3 in {len(step.rows) for step in steps}, "no step was padded"
    assert {step.cross is not None for step in steps} == {False, engine.shard.model.cross_attends}


@pytest.mark.parametrize("family", SUBJECTS)
def test_replayed_steps_equal_eager_ones(family, tiny):
    assert_graphs_change_nothing(family, tiny(family))


def test_replayed_with_collectives_and_stages(tiny):
    assert_graphs_change_nothing("llava", tiny("llava"), tp=2, pp=2)


@pytest.mark.parametrize("reads", [lambda x: x * int(x[0]), lambda x: x[x > 0], lambda x: x * x.tolist()[0]])
def test_the_recorder_refuses_what_a_graph_would(reads):
    x = torch.ones(2)
    with torch.inference_mode(), pytest.raises(AssertionError, match="cannot hold"):
        record(lambda: reads(x))


def test_batch_sizes():
    assert batch_sizes(1) == [1]
    assert batch_sizes(40) == [1, 2, 4, 8, 16, 32, 40]
    assert batch_sizes(10_000)[-2:] == [496, 512]


def test_arrays_of_any_type_and_shape_travel_in_one_buffer():
    tensors = [torch.arange(3).int(), torch.empty(0).long(), torch.randn(2, 5), torch.arange(12).view(3, 4)[:, :3]]
    copies = copy_together(tensors, torch.device("cpu"))
    torch.testing.assert_close(copies, tensors, rtol=0, atol=0)
    assert len({copy.untyped_storage().data_ptr() for copy in copies}) == 1


@pytest.mark.parametrize("family", SUBJECTS)
def test_the_rehearsal_runs(family, tiny):
    with local_engine(settings_for(tiny(family), step_patches=1)) as engine:
        shard = engine.shard
        assert memory.rehearse(shard.model, shard.limits, torch.empty(0)) > 0


@pytest.mark.parametrize(("other_card", "spare"), [("another", 38 * GIB), ("mine", 17 * GIB)])
def test_ranks_that_share_a_card_divide_its_memory(other_card, spare):
    card = mock.Mock()
    card.max_memory_reserved.return_value, card.memory_reserved.return_value = 21 * GIB, 14 * GIB
    card.mem_get_info.return_value = 62 * GIB, 80 * GIB
    card.get_device_properties.return_value.uuid = "mine"
    team = SimpleNamespace(exchange=lambda mine: [mine, (other_card, mine[1])])
    model, limits = SimpleNamespace(media_width=1), SimpleNamespace(media_rows=0)
    # A rank needs 4 GiB: 7 at the peak, less the rehearsal's own cache, plus the reserve. 20 are left to others.
    with mock.patch.object(torch, "cuda", card), mock.patch.object(memory, "rehearse", return_value=4 * GIB):
        assert memory._spare_gpu_bytes(model, limits, torch.empty(0), 0.75, team) == spare


@pytest.mark.parametrize(
    ("device", "capability", "dtype", "cause"),
    [("cpu", None, "auto", "needs a GPU"), ("cuda", (8, 6), "auto", "sm_86"), ("cuda", (9, 0), "float32", "bfloat16")],
)
def test_fp8_is_refused_by_name(device, capability, dtype, cause):
    with (
        mock.patch("torch.cuda.get_device_capability", return_value=capability),
        pytest.raises(SetupError, match=cause),
    ):
        choose_precision(dtype, torch.device(device), "fp8")
