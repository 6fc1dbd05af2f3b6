"""Converts between the bits in a register and the numbers that they stand for.

A register has no type: it is a uint64 for each lane, and each instruction names the type to read it as. Floats of every
width are read as float32. A pair, such as `bf16x2`, is read as two rows, of which the first is the low half.
"""

import numpy as np
import torch

INTEGERS = {
    f"{letter}{bits}": np.dtype(f"{kind}{bits}")
    for letter, kind in [("s", "int"), ("u", "uint"), ("b", "uint")]
    for bits in (8, 16, 32, 64)
}
FLOAT_BITS = {"f32": 32, "f16": 16, "bf16": 16, "e4m3": 8}
PAIRS = {"f16x2": "f16", "bf16x2": "bf16", "e4m3x2": "e4m3"}
TYPES = {*INTEGERS, *FLOAT_BITS, *PAIRS, "pred"}

E4M3_VALUES = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()
E4M3_MAX = 448


def width_of(type):
    """Return the size in bits of one number of this type."""
    return FLOAT_BITS.get(type) or 8 * INTEGERS[type].itemsize


def decode(bits, type):
    if type in INTEGERS:
        return bits.astype(INTEGERS[type])
    match type:
        case "f32":
            return bits.astype(np.uint32).view(np.float32)
        case "pred":
            return bits.astype(bool)
        case "bf16":
            return (bits.astype(np.uint32) << 16).view(np.float32)
        case "f16":
            return bits.astype(np.uint16).view(np.float16).astype(np.float32)
        case "e4m3":
            return E4M3_VALUES[bits.astype(np.uint8)]
    half = PAIRS[type]
    return decode(np.array([bits, bits >> width_of(half)]), half)


def encode(values, type):
    """Floats round to the nearest, and integers wrap. Signed integers fill the register with their sign."""
    if type in INTEGERS:
        return values.astype(INTEGERS[type]).astype(np.uint64)
    match type:
        case "f32":
            bits = values.astype(np.float32).view(np.uint32)
        case "pred":
            bits = values.astype(bool)
        case "bf16":
            bits = _round_with_torch(values, torch.bfloat16, torch.uint16)
        case "f16":
            bits = values.astype(np.float16).view(np.uint16)
        case "e4m3":
            bits = _round_with_torch(values.clip(-E4M3_MAX, E4M3_MAX), torch.float8_e4m3fn, torch.uint8)
        case _:
            low, high = encode(values, PAIRS[type])
            bits = low | high << width_of(PAIRS[type])
    return bits.astype(np.uint64)


def _round_with_torch(values, dtype, bits_dtype):
    """NumPy lacks these types."""
    return torch.from_numpy(values.astype(np.float32)).to(dtype).view(bits_dtype).numpy()
