"""Runs PyTorch's operations on GPU tensors: refuses what CUDA refuses, notes what waits, and computes on the CPU."""

from functools import cache

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.simulated_gpu import nccl
from tests.simulated_gpu.libraries import STAND_INS
from tests.simulated_gpu.state import card, thread
from tests.simulated_gpu.tensors import GpuTensor, is_pinned, map_tensors, on_host, pin, tensors_in

COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
LAUNCH_NOTHING = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "detach_"}
READ_ON_THE_HOST = {
    "_local_scalar_dense",
    "_unique2",
    "bincount",
    "equal",
    "masked_select",
    "nonzero",
    "repeat_interleave",
}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


class Mode(TorchDispatchMode):
    """Catches the operations that make a GPU tensor out of none, which a tensor subclass cannot."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return dispatch(operation, args, kwargs or {})

    @classmethod
    def _should_skip_dynamo(cls):
        return False


def dispatch(operation, args, kwargs):
    name, given, target = operation.overloadpacket.__name__, tensors_in((args, kwargs)), _target(args, kwargs)
    on_gpu = [tensor for tensor in given if isinstance(tensor, GpuTensor)]
    goes_to_gpu = target is not None and target.type == "cuda"
    if not on_gpu and not goes_to_gpu:
        return _run_on_cpu(operation, name, args, kwargs)
    if operation.namespace == "symm_mem":
        return nccl.one_shot_all_reduce(*args)
    if operation.namespace == "prim":
        return args[0].device
    if _is_composite(operation):
        with Mode():
            return operation._op_dk(COMPOSITE, *args, **kwargs)

    goes_to_host = not isinstance(args[0], GpuTensor) if name == "copy_" else target is not None and not goes_to_gpu
    if name in ("copy_", "_to_copy") and (goes_to_host or len(on_gpu) < len(given)):
        _check_copy(name, args, kwargs, goes_to_host)
    else:
        _check_launch(operation, name, args, given, on_gpu)

    result = _compute(operation, name, args, kwargs, goes_to_gpu)
    if goes_to_host:
        return result
    index = target.index if goes_to_gpu else on_gpu[0].device.index
    written = on_gpu if operation._schema.is_mutable else ()
    return map_tensors(lambda values: _wrap(values, thread.device if index is None else index, written), result)


def _target(args, kwargs):
    """Return the device that the operation names, if any."""
    named = kwargs.get("device") or next((each for each in args if isinstance(each, torch.device)), None)
    return named and torch.device(named)


@cache
def _is_composite(operation):
    return operation not in STAND_INS and torch._C._dispatch_has_kernel_for_dispatch_key(operation.name(), COMPOSITE)


@cache
def _has_cuda_kernel(operation):
    return operation in STAND_INS or torch._C._dispatch_has_computed_kernel_for_dispatch_key(operation.name(), "CUDA")


def _run_on_cpu(operation, name, args, kwargs):
    if name in ("pin_memory", "_pin_memory"):
        return pin(args[0].clone())
    if kwargs.get("pin_memory"):
        return pin(operation(*args, **kwargs | {"pin_memory": False}))
    return operation(*args, **kwargs)


def _check_copy(name, args, kwargs, goes_to_host):
    """A copy between the host and a GPU waits, unless it is told not to and the host's side is pinned."""
    if name == "copy_":
        source, dtype, non_blocking = args[1], args[0].dtype, args[2:] == (True,)
        pinned = is_pinned(args[0] if goes_to_host else source)
        if not goes_to_host and not source.ndim:
            return card.count("launch")  # A single value is an argument of a fill.
    else:
        source, dtype, non_blocking = args[0], kwargs.get("dtype") or args[0].dtype, kwargs.get("non_blocking")
        pinned = goes_to_host or is_pinned(source)
    if non_blocking and pinned and thread.captured is None:
        return card.count("asynchronous copy")
    if dtype is not source.dtype and not non_blocking:
        card.counts["values converted on the host"] += source.numel()
    return card.sync("a copy to the host" if goes_to_host else "a blocking copy to the GPU")


def _check_launch(operation, name, args, given, on_gpu):
    # CUDA takes a CPU tensor as a single value, as a pattern to copy the shape of, or as indices.
    on_cpu = [tensor for tensor in given if not isinstance(tensor, GpuTensor) and tensor.ndim]
    indices = tensors_in(args[1]) if name in INDEXING and isinstance(args[0], GpuTensor) else []
    strays = [tensor for tensor in on_cpu if not any(tensor is index for index in indices)]
    is_pattern = name.endswith("_like") or name.startswith("new_")
    if (strays and not is_pattern) or (len({tensor.device for tensor in on_gpu}) > 1 and name != "copy_"):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operation}.")
    if name in READ_ON_THE_HOST or any(index.is_cpu or index.dtype is torch.bool for index in indices):
        card.sync(name)
    elif not operation.is_view and name not in LAUNCH_NOTHING:
        assert _has_cuda_kernel(operation), f"{operation} has no CUDA kernel"
        card.count("launch")


def _compute(operation, name, args, kwargs, goes_to_gpu):
    function, args = STAND_INS.get(operation, operation), on_host(args)
    kwargs = {key: value for key, value in on_host(kwargs).items() if key not in ("pin_memory", "non_blocking")}
    if goes_to_gpu:
        kwargs["device"] = torch.device("cpu")
    result = function(*args, **kwargs)

    def compute_again():
        for kept, new in zip(tensors_in(result), tensors_in(function(*args, **kwargs)), strict=True):
            if kept is not new:
                kept.copy_(new)

    if thread.captured is not None and not operation.is_view and name not in LAUNCH_NOTHING:
        thread.captured.append(compute_again)
    return result


def _wrap(values, index, written):
    """Return a result as a GPU tensor: the argument itself, if the operation wrote it in place."""
    for argument in written:
        if argument.on_host is values:
            if (argument.shape, argument.stride()) != (values.shape, values.stride()):
                argument.data = GpuTensor(values, index)
            return argument
    return GpuTensor(values, index)
