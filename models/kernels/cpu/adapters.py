"""Adds LoRA terms to a product in one call, each row through its own adapter alone."""

from typing import Any

import numpy as np
from numba import carray

from shardline.models.kernels.cpu.jit import floats, integers, kernel, thread_count, thread_index
from shardline.models.kernels.cpu.lanes import LANES, load, multiply_add, prefetch, splat, store

AHEAD = 64
"""How many floats ahead of its use a weight is fetched."""


@kernel
def add_terms(arguments: Any) -> None:
    """A term is a seat, a rank, the addresses of `down` and `up`, and its first output and their number. A group is a
    seat and four of its rows, which may repeat. `scratch` has `room` floats for each group."""
    x, y, terms, term_count, inputs, outputs, groups, group_count, scratch, room = carray(arguments, 10)
    ys, rows, table = floats(y), integers(groups), integers(terms)
    for group in range(thread_index(), group_count, thread_count()):
        a, b, c, d = rows[5 * group + 1], rows[5 * group + 2], rows[5 * group + 3], rows[5 * group + 4]
        xa, xb = floats(x + 4 * a * inputs), floats(x + 4 * b * inputs)
        xc, xd = floats(x + 4 * c * inputs), floats(x + 4 * d * inputs)
        low = floats(scratch + 4 * group * room)
        for term in range(0, 6 * term_count, 6):
            if table[term] != rows[5 * group]:
                continue
            rank, up, start, width = table[term + 1], floats(table[term + 3]), table[term + 4], table[term + 5]
            for line in range(rank):
                down = floats(table[term + 2] + 4 * line * inputs)
                sa = sb = sc = sd = np.float32(0)
                for at in range(inputs):
                    weight = down[at]
                    sa, sb, sc, sd = (
                        sa + weight * xa[at],
                        sb + weight * xb[at],
                        sc + weight * xc[at],
                        sd + weight * xd[at],
                    )
                low[4 * line], low[4 * line + 1], low[4 * line + 2], low[4 * line + 3] = sa, sb, sc, sd

            # All four rows are read before any is written, so one that repeats gets its term once.
            ya, yb, yc, yd = a * outputs + start, b * outputs + start, c * outputs + start, d * outputs + start
            whole = width - width % LANES
            for at in range(0, whole, LANES):
                va, vb, vc, vd = load(ys, ya + at), load(ys, yb + at), load(ys, yc + at), load(ys, yd + at)
                for line in range(rank):
                    prefetch(up, line * width + at + AHEAD)
                    weights = load(up, line * width + at)
                    va = multiply_add(splat(low[4 * line]), weights, va)
                    vb = multiply_add(splat(low[4 * line + 1]), weights, vb)
                    vc = multiply_add(splat(low[4 * line + 2]), weights, vc)
                    vd = multiply_add(splat(low[4 * line + 3]), weights, vd)
                store(ys, ya + at, va)
                store(ys, yb + at, vb)
                store(ys, yc + at, vc)
                store(ys, yd + at, vd)
            for at in range(whole, width):
                for line in range(rank):
                    weight = up[line * width + at]
                    sa, sb = ys[ya + at] + weight * low[4 * line], ys[yb + at] + weight * low[4 * line + 1]
                    sc, sd = ys[yc + at] + weight * low[4 * line + 2], ys[yd + at] + weight * low[4 * line + 3]
                    ys[ya + at], ys[yb + at], ys[yc + at], ys[yd + at] = sa, sb, sc, sd
