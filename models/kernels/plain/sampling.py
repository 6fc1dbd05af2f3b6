"""Gumbel-max sampling whose noise is a function of (key, token id) alone."""

import torch
from torch import Tensor


def sample(logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor, keys: Tensor) -> Tensor:
    """One token for each row of float32 logits. The filters apply in the order of the arguments.

    A temperature of 0 takes the likeliest token, and a `top_k` of 0 keeps all. `keys` is int32 [rows, 2].
    """
    greedy = (temperature == 0)[:, None]
    scaled = (logits - logits.amax(-1, keepdim=True)) / temperature[:, None].masked_fill(greedy, 1)
    floor = min_p[:, None].log()
    mass = scaled.exp()
    if most := min(int(top_k.max()), logits.shape[-1]):
        kth = scaled.topk(most).values.gather(1, top_k[:, None].long().clamp(1, most) - 1)
        kth.masked_fill_(top_k[:, None] == 0, -torch.inf)
        mass *= scaled >= kth
        floor = floor.maximum(kth)
    scores = (
        gumbel(keys, logits.shape[-1]).masked_fill_(greedy, 0).add_(scaled).masked_fill_(scaled < floor, -torch.inf)
    )
    tokens = scores.argmax(-1)

    # The nucleus is the tokens with less than top_p of the mass above them. A winner outside it rules out everything
    # as unlikely as itself, which finds the winner inside it in a few rounds, without a sort.
    allowed = top_p * mass.sum(-1)
    rows = (top_p < 1).nonzero()[:, 0]
    while len(rows):
        above = scaled[rows] > scaled[rows, tokens[rows], None]
        outside = ((mass[rows] * above).sum(-1) >= allowed[rows]) & above.any(-1)
        rows = rows[outside]
        tokens[rows] = scores[rows].masked_fill_(~above[outside], -torch.inf).argmax(-1)
    return tokens


def gumbel(keys: Tensor, vocabulary: int) -> Tensor:
    token_ids = torch.arange(vocabulary, dtype=torch.int32, device=keys.device)
    bits = _mix(_mix(token_ids ^ keys[:, :1]).add_(keys[:, 1:]))
    # 23 bits and a half are exact in float32, so neither 0 nor 1 occurs.
    uniform = bits.bitwise_and_(2**23 - 1).float().add_(0.5).mul_(2.0**-23)
    return uniform.log_().neg_().log_().neg_()


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's finalizer, in place. The masks make int32's shifts logical."""
    x ^= (x >> 16).bitwise_and_(0xFFFF)
    x *= 0x85EBCA6B - 2**32
    x ^= (x >> 13).bitwise_and_(0x7FFFF)
    x *= 0xC2B2AE35 - 2**32
    x ^= (x >> 16).bitwise_and_(0xFFFF)
    return x
