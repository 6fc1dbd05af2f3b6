"""The routed half of a mixture-of-experts layer."""

import torch
from torch import Tensor
from torch.nn import functional as F

from shardline.models.kernels.plain.elementwise import gated


def experts(x: Tensor, gate_up: Tensor, down: Tensor, chosen: Tensor, weights: Tensor, activation: str) -> Tensor:
    """Each token's weighted sum of its chosen experts' gated MLPs.

    `gate_up` is [experts, 2 * width, hidden] and `down` is [experts, hidden, width]. `chosen` and `weights` are
    [tokens, k], and a choice of -1 is skipped.
    """
    result = torch.zeros_like(x, dtype=torch.float32)
    order = chosen.flatten().argsort(stable=True)
    skipped, *counts = torch.bincount(chosen.flatten() + 1).tolist()
    tokens = (order[skipped:] // chosen.shape[1]).split(counts)
    factors = weights.flatten()[order[skipped:], None].float().split(counts)
    for expert, count in enumerate(counts):
        if count:
            output = F.linear(gated(F.linear(x[tokens[expert]], gate_up[expert]), activation), down[expert])
            result.index_add_(0, tokens[expert], output * factors[expert])
    return result.to(x.dtype)
