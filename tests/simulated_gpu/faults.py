"""Faults to plant in a rank. Each function returns a context in which the product or its machine is broken."""

import ctypes
import signal
import threading
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric_memory

from shardline.models.blocks import pixels
from shardline.models.blocks.rotary import Rotary
from shardline.models.kernels.gpu import TRITON
from shardline.workers.execution.sampler import Sampler
from tests.simulated_gpu import cuda, nccl
from tests.simulated_gpu.state import card, thread


def _on_faulty_gpu(broken, sound):
    """Return a function that is `broken` on the faulty GPU, and there is given `sound` as its first argument."""

    def function(*args, **kwargs):
        is_faulty = thread.device == card.machine.faulty_gpu
        return broken(sound, *args, **kwargs) if is_faulty else sound(*args, **kwargs)

    return function


def _break(owner, name, broken):
    return mock.patch.object(owner, name, _on_faulty_gpu(broken, getattr(owner, name)))


def _break_kernel(name, broken):
    return mock.patch.dict(TRITON, {name: _on_faulty_gpu(broken, TRITON[name])})


def _raising(message):
    def broken(*args, **kwargs):
        raise RuntimeError(message)

    return broken


# Mistakes in the product, which the simulation must notice.


def pixels_left_on_the_host():
    return _break(pixels, "upload", lambda upload, array, device: torch.from_numpy(array))


def tensor_made_without_a_device():
    return _break(Rotary, "forward", lambda forward, self, at: forward(self, at + 0 * torch.arange(at.shape[1])))


def host_pointer_given_to_triton():
    return _break_kernel("add_rms_norm", lambda norm, x, residual, weight, eps: norm(x, residual, weight.cpu(), eps))


def value_read_in_a_step():
    def sample(sound, self, logits, *args):
        if thread.is_in_step:
            logits.max().item()
        return sound(self, logits, *args)

    return _break(Sampler, "sample", sample)


def blocking_copy_in_a_step():
    return _break(pixels, "upload", lambda upload, array, device: torch.from_numpy(array).to(device))


def kernel_variant_left_out_of_the_start():
    def gated(sound, x, activation):
        return sound(x, "gelu" if card.phase == "ready" else activation)

    return _break_kernel("gated", gated)


def steps_lose_their_positions():
    def forward(sound, self, positions):
        return sound(self, torch.zeros_like(positions) if thread.is_in_step else positions)

    return _break(Rotary, "forward", forward)


def value_read_in_a_graph():
    def forward(sound, self, positions):
        if thread.captured is not None:
            int(positions.max())
        return sound(self, positions)

    return _break(Rotary, "forward", forward)


# Fast paths that fail, which a starting rank must notice and do without.


def attention_misses_its_last_key():
    def attend(sound, queries, cache, paging, *args):
        return sound(queries, cache, type(paging)(**vars(paging) | {"end": paging.end - 1}), *args)

    return _break_kernel("paged_attention", attend)


def norm_does_not_compile():
    return _break_kernel("add_rms_norm", _raising("PTXAS error: Internal Triton PTX codegen error"))


def keys_are_stored_one_slot_late():
    def rotate_and_store(sound, qkv, rotation, cache, slots):
        return sound(qkv, rotation, cache, (slots + 1) % cache.flatten(0, 1).shape[0])

    return _break_kernel("rotate_and_store", rotate_and_store)


def tower_is_not_rotated():
    return _break_kernel("rotate", lambda sound, heads, rotation: None)


def experts_give_nans():
    return _break_kernel("experts", lambda sound, *args: sound(*args).fill_(torch.nan))


def gemv_drops_an_output():
    def gemv(sound, *args):
        result = sound(*args)
        return result.scatter_(-1, result.abs().argmax(-1, keepdim=True), 0)

    return _break_kernel("gemv", gemv)


def sampler_ignores_its_noise():
    return _break_kernel("sample", lambda sound, logits, *args: logits.argmax(-1))


def fp8_product_ignores_its_scales():
    def multiply(sound, x, weight, scales, bias):
        return sound(x, weight, torch.ones_like(scales), bias)

    return _break_kernel("fp8_matmul", multiply)


def graph_replays_stale_positions():
    def forward(sound, self, positions):
        return sound(self, torch.zeros_like(positions) if thread.captured is not None else positions)

    return _break(Rotary, "forward", forward)


def symmetric_memory_cannot_be_shared():
    return _break(symmetric_memory, "rendezvous", _raising("CUDA driver error: invalid device ordinal"))


def symmetric_sum_is_doubled():
    return _break(nccl, "one_shot_all_reduce", lambda sound, *args: _doubled(sound(*args)))


def _doubled(total):
    total.on_host.mul_(2)
    return total


# Machines on which a start must fail, and say why.


def old_driver():
    message = "The NVIDIA driver on your system is too old (found version 12040). Please update your GPU driver."
    return mock.patch.object(torch.cuda, "set_device", _raising(message))


def pipeline_link_is_down():
    def recv(sound, tensor, rank):
        # NCCL prints through C's standard output, which Python's own buffering does not cover.
        ctypes.CDLL(None).puts(b"node:1:1 [1] misc/socket.cc:567 NCCL WARN socketPollConnect: No route to host")
        raise dist.DistBackendError("NCCL error: unhandled system error\nncclSystemError: System call failed.")

    return _break(dist, "recv", recv)


def replay_crashes_the_process():
    return mock.patch.object(cuda.Graph, "replay", side_effect=lambda: signal.raise_signal(signal.SIGSEGV))


def rendezvous_hangs():
    return _break(symmetric_memory, "rendezvous", lambda sound, *args: threading.Event().wait())
