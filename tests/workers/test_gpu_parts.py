"""The parts of the GPU path that need no device, real or simulated."""

import shutil
import sysconfig
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from shardline.models.errors import SetupError
from shardline.models.kernels.products import GpuProduct
from shardline.models.loading.precision import choose_precision
from shardline.models.parallel.layers import Linear
from shardline.workers.execution.graphs import batch_sizes
from shardline.workers.execution.staging import copy_together
from shardline.workers.startup import gemv_timing, gpu, memory
from shardline.workers.startup.fallbacks import Disagreement, require_agreement

GIB = 2**30
GPU = torch.device("cuda:0")


def test_batch_sizes():
    assert batch_sizes(1) == [1]
    assert batch_sizes(40) == [1, 2, 4, 8, 16, 32, 40]
    assert batch_sizes(10_000)[-2:] == [496, 512]


def test_arrays_of_any_type_and_shape_travel_in_one_buffer():
    tensors = [torch.arange(3).int(), torch.empty(0).long(), torch.randn(2, 5), torch.arange(12).view(3, 4)[:, :3]]
    copies = copy_together(tensors, torch.device("cpu"))
    torch.testing.assert_close(copies, tensors, rtol=0, atol=0)
    assert len({copy.untyped_storage().data_ptr() for copy in copies}) == 1


@pytest.mark.parametrize(("other_card", "spare"), [("another", 38 * GIB), ("mine", 17 * GIB)])
def test_ranks_that_share_a_card_divide_its_memory(other_card, spare):
    card = mock.Mock()
    card.max_memory_reserved.return_value, card.memory_reserved.return_value = 21 * GIB, 14 * GIB
    card.mem_get_info.return_value = 62 * GIB, 80 * GIB
    card.get_device_properties.return_value.uuid = "mine"
    team = SimpleNamespace(exchange=lambda mine: [mine, (other_card, mine[1])])
    rehearsal = SimpleNamespace(run_largest_step=lambda: 4 * GIB)
    # A rank needs 4 GiB: 7 at the peak, less the rehearsal's own cache, plus the reserve. 20 are left to others.
    with mock.patch.object(torch, "cuda", card):
        assert memory._spare_gpu_bytes(rehearsal, 0, GPU, 0.75, team) == spare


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


@pytest.mark.parametrize(("version", "is_refused"), [("2.11.0+cu130", True), ("2.12.0+cu130", False)])
def test_fp8_on_ada_needs_a_torch_that_does_not_hang(version, is_refused, monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 9))
    if is_refused:
        with pytest.raises(SetupError, match=r"needs torch 2\.12"):
            choose_precision("auto", GPU, "fp8")
    else:
        assert choose_precision("auto", GPU, "fp8").weights == "fp8"


def test_a_torch_without_cuda_is_named(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(SetupError, match=r"built without CUDA; install a CUDA build of torch, or use --device cpu\.$"):
        gpu.prepare_gpu(GPU, needs_triton=True)


def test_a_gpu_that_torch_cannot_reach_gets_one_sentence():
    # The tests hide every GPU, so this is PyTorch's real error, whatever the machine.
    with pytest.raises(SetupError, match=r"^PyTorch [^\n]* or use --device cpu\.$"):
        gpu.prepare_gpu(GPU, needs_triton=True)


def test_a_missing_compiler_or_header_is_named(monkeypatch, tmp_path):
    pytest.importorskip("triton")
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(shutil, "which", lambda program: None)
    with pytest.raises(SetupError, match=r"need a C compiler, .*install gcc, or .*--no-triton-kernels"):
        gpu._require_triton()
    monkeypatch.setenv("CC", "cc")
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: tmp_path)
    with pytest.raises(SetupError, match=r"need Python.h, .*python3-dev"):
        gpu._require_triton()
    (tmp_path / "Python.h").touch()
    gpu._require_triton()


def test_agreement_allows_rounding_and_nothing_else():
    exact = torch.randn(64, 4096, generator=torch.Generator().manual_seed(0))
    plain = exact.bfloat16()
    require_agreement((exact * (1 + torch.randn_like(exact) / 256)).bfloat16(), plain)
    for value in (2.0, torch.nan, torch.inf):
        wrong = plain.clone()
        wrong[63, 4095] += value
        with pytest.raises(Disagreement):
            require_agreement(wrong, plain)


@pytest.mark.parametrize(("ours", "theirs", "uses_gemv"), [(0.1, -0.3, False), (-0.1, 0.3, True)])
def test_ranks_whose_timings_of_gemv_differ_go_by_their_sum(ours, theirs, uses_gemv, monkeypatch):
    monkeypatch.setattr(gemv_timing, "_milliseconds_saved", lambda product: ours)
    layer = Linear(8, 4)
    layer.pack(GpuProduct)
    gemv_timing.choose_gemv(layer, SimpleNamespace(exchange=lambda mine: [mine, dict.fromkeys(mine, theirs)]))
    assert layer.product.uses_gemv is uses_gemv
