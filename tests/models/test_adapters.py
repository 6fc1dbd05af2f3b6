"""Adapters answer as the model that peft merges them into, and one that cannot be applied whole is refused."""

import json
import shutil
from dataclasses import replace
from functools import cache
from unittest import mock

import pytest
import torch
from safetensors.torch import load, save_file

from shardline.models import kernels
from shardline.models.adapters.compiled import CompiledStack
from shardline.models.adapters.reading import AdapterReader
from shardline.models.adapters.stack import MaskedStack, Seating, Term, own_terms, stacked_size
from shardline.models.errors import InputError, SetupError
from shardline.models.loading.shapes import outline
from shardline.models.parallel.layers import Linear
from shardline.models.registry import load_prompter
from shardline.workers.requests import Request
from shardline.workers.scheduling.seats import Room, Seats
from tests.families import SUBJECTS
from tests.support.adapters import DECODER, adapt, declared, merged_reference
from tests.support.conversations import build_prompt
from tests.support.parity import assert_answers, start

pytestmark = pytest.mark.filterwarnings("ignore:The following .*_pattern keys")

TOKENS = 8
GEMMA_EXTRAS = r"|.*language_model.*(linear_left|linear_right|per_layer_\w*(gate|projection)|altup_\w+\.\d)"
OPTIONS = {
    "all": {},
    "some": {
        "seed": 1,
        "target_modules": DECODER + r".*(q_proj|v_proj|up_proj|down_proj|query_key_value|4h_to_h)" + GEMMA_EXTRAS,
        "use_rslora": True,
        "rank_pattern": {"v_proj": 2, r"1\.mlp\.\w+": 7},
        "alpha_pattern": {"q_proj": 3, "query_key_value": 3},
    },
}


@pytest.fixture(scope="module")
def cases(tiny, tmp_path_factory):
    """For the base and two adapters, prompts with the reference's answers."""

    @cache
    def of(family):
        subject, base, root = SUBJECTS[family], tiny(family), tmp_path_factory.mktemp(family)
        references = {None: subject.reference(base)}
        for name, options in OPTIONS.items():
            reference = merged_reference(subject, base, root / name, **options)
            references[declared(root / name)] = reference
        prompter, conversations = load_prompter(base), list(subject.conversations().values())[:2]
        return [
            (replace(build_prompt(prompter, each), adapter=adapter), reference.answer(each, TOKENS))
            for each in conversations
            for adapter, reference in references.items()
        ]

    return of


@pytest.mark.parametrize("family", SUBJECTS)
@pytest.mark.parametrize("shape", [{}, {"tp": 3, "step_tokens": 29}], ids=["whole", "tp3"])
def test_a_mixed_batch_equals_the_merged_models(family, shape, tiny, cases):
    (_, base), *adapted = cases(family)[:3]
    assert all((each.logits[0] - base.logits[0]).abs().max() > 0.02 for _, each in adapted), "an adapter does nothing"
    with start(tiny(family), **shape) as engine:
        assert_answers(engine, cases(family), Seats(str(tiny(family))))


@pytest.mark.parametrize("family", ["gemma3n", "mllama"])
def test_pipelined(family, tiny, cases):
    with start(tiny(family), tp=2, pp=2, max_batch=4) as engine:
        seats = Seats(str(tiny(family)))
        assert_answers(engine, cases(family), seats)
        assert_answers(engine, cases(family)[:1], seats)


@pytest.mark.parametrize("family", ["gemma3n", "mllama"])
def test_without_the_compiled_kernels_as_on_a_gpu(family, tiny, cases):
    with start(tiny(family)) as engine, mock.patch.dict(kernels._on_cpu, clear=True):
        assert_answers(engine, cases(family), Seats(str(tiny(family))))


def test_the_compiled_kernel_on_ragged_sizes():
    torch.manual_seed(0)
    layer, x, seats = Linear(37, 50), torch.randn(23, 37), torch.randint(-1, 2, [23])
    layer.product, expected = lambda x: torch.zeros(len(x), 50), torch.zeros(23, 50)
    parts = {0: [(3, 0, 35), (5, 35, 15)], 1: [(1, 7, 16)]}
    adapters = {
        seat: {layer: [Term(torch.randn(rank, 37), torch.randn(rank, width), start) for rank, start, width in each]}
        for seat, each in parts.items()
    }
    for seat, terms in adapters.items():
        for down, up, first in terms[layer]:
            expected[seats == seat, first : first + up.shape[1]] += x[seats == seat] @ down.T @ up
    with CompiledStack(adapters).applied(Seating(seats, seats[:1], seats[:0])):
        torch.testing.assert_close(layer(x), expected, atol=1e-4, rtol=0)
    assert not layer(x).any()


def test_adapters_take_turns_in_one_seat_and_share_no_blocks(tiny, cases):
    seats, (base, first, second) = Seats(str(tiny("llava")), count=1), cases("llava")[3:]
    with start(tiny("llava")) as engine:
        answers = [assert_answers(engine, [case], seats)[0] for case in (base, first, second, first, base)]
    assert [bool(outputs[0].cached_tokens) for outputs in answers] == [False, False, False, True, True]
    assert seats.take(Request(0, replace(first[0]), None))
    assert not seats.take(Request(1, replace(second[0]), None))


def test_adapters_wait_for_room_and_one_that_could_never_fit_is_refused(tiny, cases):
    def take(number, adapter):
        return seats.take(Request(number, replace(cases("llava")[0][0], adapter=adapter), None))

    base, adapters = tiny("llava"), [prompt.adapter for prompt, _ in cases("llava")[1:3]]
    (rank,), sizes = outline(base, 2, 1), []
    for factors in map(AdapterReader(base).read, adapters):
        stack = MaskedStack({0: own_terms(rank, factors, torch.float32)}, torch.empty(0))
        sizes.append(sum(down.numel() + up.numel() for _, down, up, _ in stack._layers))
        assert stacked_size(rank, factors) == sizes[-1]

    seats = Seats(str(base), room=Room(sum(sizes), tp=2))
    assert [take(0, adapters[0]), take(1, adapters[1])] == [True, True]

    seats = Seats(str(base), room=Room(sum(sizes) - 1, tp=2))
    assert [take(0, adapters[0]), take(1, adapters[1])] == [True, False]
    with mock.patch.object(AdapterReader, "read", side_effect=AssertionError("read again while waiting")):
        assert not take(1, adapters[1])
    seats.leave(0)
    assert [take(1, adapters[1]), take(2, adapters[0])] == [True, False]

    seats = Seats(str(base), room=Room(sizes[0] // 2, tp=2))
    with pytest.raises(InputError, match=r"only 50% of it fits.*lower gpu_memory_share"):
        take(0, adapters[0])


@pytest.fixture
def folder(cases, tmp_path):
    return shutil.copytree(cases("llava")[1][0].adapter.folder, tmp_path / "adapter")


def assert_refused(tiny, folder, cause):
    with pytest.raises(SetupError, match=cause):
        AdapterReader(tiny("llava")).read(declared(folder))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"target_modules": ["q_proj"]}, r"vision_tower.*q_proj is not one of the decoder's"),
        ({"target_modules": ["lm_head"]}, "lm_head is not one of the decoder's"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens.lora_embedding_A is not a LoRA factor"),
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["multi_modal_projector"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"size": 1e9}, "not numbers within"),
    ],
)
def test_what_would_not_be_applied_is_refused_by_name(options, cause, tiny, tmp_path):
    adapt(SUBJECTS["llava"].reference(tiny("llava")).model, tmp_path, **options)
    assert_refused(tiny, tmp_path, cause)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"bias": "all"}, "bias='all'"),
        ({"some_new_option": 1}, "some_new_option"),
        ({"r": 5}, r"must be floats of \(5, "),
        ({"r": 0}, "malformed"),
        ({"lora_alpha": float("nan")}, "not numbers"),
        ({"rank_pattern": {"(": 1}}, "malformed"),
    ],
)
def test_a_bad_config_is_refused(change, cause, tiny, folder):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert_refused(tiny, folder, cause)


def test_damaged_changed_and_vanished_files(tiny, folder, cases):
    request = Request(0, replace(cases("llava")[0][0], adapter=declared(folder)), None)
    path, seats = folder / "adapter_model.safetensors", Seats(str(tiny("llava")))
    save_file(dict(sorted(load(path.read_bytes()).items())[1:]), path)
    assert_refused(tiny, folder, "lora_A.weight is missing")
    path.write_bytes(path.read_bytes()[:-9])
    assert_refused(tiny, folder, "malformed")
    with pytest.raises(InputError, match="have changed"):
        seats.take(request)
    path.unlink()
    with pytest.raises(InputError, match="No such file"):
        seats.take(request)
