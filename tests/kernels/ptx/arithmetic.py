"""Instructions that compute with numbers, in each lane by itself.

Those that a GPU only approximates, such as `ex2.approx`, are exact here.
"""

import numpy as np

from tests.kernels.ptx.formats import PAIRS, width_of

COMPARISONS = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),  # Unlike `!=`, this is false for NaN.
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
    "num": lambda a, b: ~np.isnan(a) & ~np.isnan(b),
}
ROUNDINGS_TO_INTEGER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def elementwise(function):
    """Make the handler of an instruction whose sources and destination all have one type."""

    def handler(warp, instruction):
        destination, *sources = instruction.operands
        type = instruction.type
        warp.write(destination, function(*[warp.read(source, type) for source in sources]), type)

    return handler


def multiply(warp, instruction):
    """`mul`, and `mad`, which then adds. Of a product of integers, `lo` and `hi` keep a half, and `wide` keeps all."""
    destination, left, right, *addends = instruction.operands
    type = instruction.type
    a, b = warp.read(left, type), warp.read(right, type)
    if "wide" in instruction.modifiers:
        product = _whole_product(a, b)
        type = f"{type[0]}{2 * width_of(type)}"
    elif "hi" in instruction.modifiers:
        product = (_whole_product(a, b) >> width_of(type)).astype(a.dtype)
    else:
        product = a * b
    for addend in addends:
        product = product + warp.read(addend, type)
    warp.write(destination, product, type)


def compare(warp, instruction):
    """`setp`. A comparison that ends in `u`, for unordered, is also true if either side is NaN."""
    destination, left, right = instruction.operands
    a, b = warp.read(left, instruction.type), warp.read(right, instruction.type)
    name = instruction.modifiers[0]
    result = COMPARISONS[name.removesuffix("u")](a, b)
    if name.endswith("u"):
        result |= COMPARISONS["nan"](a, b)
    warp.write(destination, result, "pred")


def select(warp, instruction):
    destination, if_true, if_false, condition = instruction.operands
    chosen = np.where(warp.read(condition, "pred"), warp.read_bits(if_true), warp.read_bits(if_false))
    warp.write_bits(destination, chosen)


def convert(warp, instruction):
    destination, *sources = instruction.operands
    to_type, from_type = instruction.types
    if to_type in PAIRS and from_type not in PAIRS:
        high, low = sources
        values = np.array([warp.read(low, from_type), warp.read(high, from_type)])
    else:
        values = warp.read(sources[0], from_type)
    for modifier in instruction.modifiers:
        if modifier in ROUNDINGS_TO_INTEGER:
            values = ROUNDINGS_TO_INTEGER[modifier](values)
    if "sat" in instruction.modifiers:
        values = values.clip(0, 1)
    warp.write(destination, values, to_type)


def _whole_product(a, b):
    return a.astype(f"{a.dtype.kind}{2 * a.itemsize}") * b


def _divide(a, b):
    """Integers round towards zero, as in C."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _fused_multiply_add(a, b, c):
    """In float64 the product is exact, as it is in a fused instruction."""
    return a.astype(np.float64) * b + c


HANDLERS = {
    "abs": elementwise(np.abs),
    "add": elementwise(np.add),
    "cvt": convert,
    "div": elementwise(_divide),
    "ex2": elementwise(np.exp2),
    "fma": elementwise(_fused_multiply_add),
    "mad": multiply,
    "max": elementwise(np.fmax),
    "min": elementwise(np.fmin),
    "mul": multiply,
    "neg": elementwise(np.negative),
    "rem": elementwise(np.fmod),
    "rsqrt": elementwise(lambda a: 1 / np.sqrt(a)),
    "selp": select,
    "setp": compare,
    "sub": elementwise(np.subtract),
}
