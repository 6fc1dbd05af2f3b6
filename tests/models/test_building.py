"""Building a model sets the device and the type of its tensors, and other threads see nothing of that."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from shardline.models.contract.model import Placement
from shardline.models.loading.building import building, real_buffers
from shardline.models.loading.loader import build
from shardline.models.registry import identify
from tests.families import SUBJECTS


def kinds(module):
    """Return the device and the type of each parameter and buffer, by its name."""
    tensors = [*module.named_parameters(), *module.named_buffers()]
    return {name: (tensor.device.type, tensor.dtype) for name, tensor in tensors}


def kinds_in_a_new_norm():
    new = kinds(nn.BatchNorm1d(4))
    return new["weight"], new["running_mean"]


@contextmanager
def pytorch_defaults(dtype):
    """PyTorch's own settings, which are the reference."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with torch.device("meta"):
            yield
    finally:
        torch.set_default_dtype(before)


def test_overlapping_builds_are_invisible_to_other_threads():
    ordinary = ("cpu", torch.float32)
    first_build, second_build = ExitStack(), ExitStack()
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        first.submit(first_build.enter_context, building("meta", torch.bfloat16)).result()
        second.submit(second_build.enter_context, building("meta", torch.float16)).result()
        second.submit(second_build.enter_context, real_buffers()).result()
        try:
            assert first.submit(kinds_in_a_new_norm).result() == (("meta", torch.bfloat16),) * 2
            assert second.submit(kinds_in_a_new_norm).result() == (("meta", torch.float16), ordinary)
            assert kinds_in_a_new_norm() == (ordinary, ordinary)
        finally:
            # The first to begin ends first, so restoring what each had found would leave the first one's settings.
            first.submit(first_build.close).result()
            second.submit(second_build.close).result()
        assert first.submit(kinds_in_a_new_norm).result() == (ordinary, ordinary)
    assert kinds_in_a_new_norm() == (ordinary, ordinary)
    assert torch.get_default_dtype() == torch.float32


def test_new_tensors_are_as_under_pytorchs_own_defaults():
    def make():
        tensors = [
            torch.zeros(2),
            torch.zeros(2, dtype=torch.float64),
            torch.ones(2, device="cpu", dtype=None),
            torch.arange(2),
            torch.arange(0, 1, 0.5),
            torch.full((2,), 1),
            torch.full((2,), 1.0),
            torch.tensor([True]),
            torch.tensor(0.5),
            torch.as_tensor(np.ones(2, np.float32)),
        ]
        return [(tensor.device, tensor.dtype) for tensor in tensors]

    with pytorch_defaults(torch.bfloat16):
        expected = make()
    with building("meta", torch.bfloat16):
        assert make() == expected


@pytest.mark.parametrize("name", SUBJECTS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_family_is_built_as_under_pytorchs_own_defaults(tiny, name, dtype):
    family, config = identify(tiny(name))
    with pytorch_defaults(dtype):
        expected = kinds(family.model(config, Placement()))
    assert kinds(build(family, config, Placement(), dtype)) == expected


def test_building_gemma_3n_changes_no_setting_of_the_process(tiny):
    """Its towers come from other libraries."""

    def settings():
        hooks = nn.modules.module._global_parameter_registration_hooks
        return torch.get_default_dtype(), nn.init.normal_, len(hooks)

    seen = {settings()}

    class Watcher(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.add(settings())
            return func(*args, **kwargs or {})

    family, config = identify(tiny("gemma3n"))
    random_state = torch.get_rng_state()
    with Watcher():
        build(family, config, Placement(), torch.bfloat16)
    assert len(seen) == 1
    assert torch.equal(torch.get_rng_state(), random_state)
