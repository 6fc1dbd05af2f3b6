"""Chooses between our `gemv` kernel and cuBLAS for one token, by timing both on this card at each weight's shape."""

import hashlib
import json
from collections import defaultdict
from pathlib import Path

import torch
from torch.nn import functional as F

from shardline.models import kernels
from shardline.models.contract.model import Model
from shardline.models.kernels.products import GpuProduct
from shardline.models.parallel.layers import Linear
from shardline.workers.collectives.team import Team

WARM_UP_MILLISECONDS, TIMED_MILLISECONDS = 2, 10
CACHE_FILE = "gemv_timing.json"

Shape = tuple[int, int, bool]
"""A weight's outputs and inputs, and whether it has a bias."""


def choose_gemv(model: Model, team: Team) -> str:
    """Set each layer to the faster product, and describe the choice. Every rank calls this at once.

    Ranks add up their timings, since a layer that each holds whole must give the same bits on all. Timings are kept
    beside Triton's kernels, so a restart makes the same choice and so gives the same answers.
    """
    by_shape: defaultdict[Shape, list[GpuProduct]] = defaultdict(list)
    for layer in model.modules():
        if isinstance(layer, Linear) and isinstance(product := layer.product, GpuProduct):
            by_shape[len(product.weight), product.weight.shape[1], product.bias is not None].append(product)
    saved: defaultdict[Shape, float] = defaultdict(float)
    for theirs in team.exchange({shape: _milliseconds_saved(each[0]) for shape, each in by_shape.items()}):
        for shape, milliseconds in theirs.items():
            saved[shape] += milliseconds
    for shape, products in by_shape.items():
        for product in products:
            product.uses_gemv = saved[shape] > 0
    return f"gemv for {sum(each > 0 for each in saved.values())} of {len(saved)} shapes"


def _milliseconds_saved(product: GpuProduct) -> float:
    """Return how much less time `gemv` takes than cuBLAS, from the cache if this card has been timed before."""
    import triton.testing
    from triton.runtime.cache import get_cache_manager

    from shardline.models.kernels.gpu import products

    weight, bias = product.weight, product.bias
    software = torch.__version__, triton.__version__, Path(products.__file__).read_bytes()
    subject = torch.cuda.get_device_name(), software, weight.dtype, weight.shape, bias is None
    cache = get_cache_manager(hashlib.sha256(repr(subject).encode()).hexdigest())
    if not cache.get_file(CACHE_FILE):
        x = weight[:1].clone()
        # do_bench empties the L2 cache before each call, as the other layers of a real step would.
        ours, cublas = (
            triton.testing.do_bench(work, WARM_UP_MILLISECONDS, TIMED_MILLISECONDS, return_mode="median")
            for work in (lambda: kernels.gemv(x, weight, None, bias), lambda: F.linear(x, weight, bias))
        )
        cache.put(json.dumps({"gemv": ours, "cuBLAS": cublas}), CACHE_FILE)
    milliseconds: dict[str, float] = json.loads(Path(cache.get_file(CACHE_FILE)).read_bytes())
    return milliseconds["cuBLAS"] - milliseconds["gemv"]
