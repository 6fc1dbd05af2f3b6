"""Turns the text of one PTX kernel into a list of instructions."""

import re
from dataclasses import dataclass
from functools import cache

from tests.kernels.ptx.formats import TYPES

IGNORED = re.compile(r"//.*|^\s*\.(loc|file|pragma)\b.*", re.MULTILINE)
"""Comments, and the directives that are not about execution."""
BRACE_OR_LABEL = re.compile(r"\s*(?:[{}]|(?P<label>[$\w]+):(?!:))")
STATEMENT = re.compile(r"(?:@(?P<guard>\S+) )?(?P<name>[\w.:]+)(?P<operands>.*)")
OPERAND = re.compile(r"(?:\{[^}]*\}|[^,])+")


@dataclass(frozen=True)
class Instruction:
    """One statement, such as `@%p1 ld.global.v2.b32 {%r1, %r2}, [%rd1+8]`."""

    text: str
    guard: str | None
    """The predicate that says which lanes run it: `%p1`."""
    opcode: str
    """`ld`"""
    modifiers: tuple[str, ...]
    """`global`, `v2` and `b32`."""
    types: tuple[str, ...]
    """Those of the modifiers that are types: `b32`."""
    operands: tuple[str, ...]
    """`{%r1,%r2}` and `[%rd1+8]`. The destination comes first."""

    @property
    def type(self):
        """The type of the sources, which is the last if there are several."""
        return self.types[-1]


@dataclass(frozen=True)
class Kernel:
    parameters: list[str]
    instructions: list[Instruction]
    labels: dict[str, int]
    """The index of the instruction that follows each label."""


@cache
def parse(ptx):
    code = IGNORED.sub("", ptx.partition(".section")[0])  # The sections hold only data for debuggers.
    signature, _, body = code[code.index(".entry") :].partition("{")
    instructions, labels = [], {}
    for statement in body.split(";"):
        while prefix := BRACE_OR_LABEL.match(statement):
            if prefix["label"]:
                labels[prefix["label"]] = len(instructions)
            statement = statement[prefix.end() :]
        statement = " ".join(statement.split())
        is_declaration = statement.startswith(".")
        if statement and not is_declaration:
            instructions.append(_parse_instruction(statement))
    return Kernel(re.findall(r"\w+_param_\d+", signature), instructions, labels)


def elements(operand):
    """Return the registers of a vector such as `{%r1,%r2}`. Any other operand is a vector of one."""
    return operand.strip("{}").split(",")


def split_address(operand):
    """Return the base and the offset of an address such as `[%rd1+8]`."""
    base, _, offset = operand.strip("[]").partition("+")
    return base, int(offset or "0", 0)


def _parse_instruction(text):
    parts = STATEMENT.match(text)
    opcode, *modifiers = parts["name"].split(".")
    # Qualifiers, as in `shared::cta`, matter only to clusters of programs and to caches.
    modifiers = tuple(modifier.partition("::")[0] for modifier in modifiers)
    types = tuple(modifier for modifier in modifiers if modifier in TYPES)
    operands = tuple(OPERAND.findall(parts["operands"].replace(" ", "")))
    return Instruction(text, parts["guard"], opcode, modifiers, types, operands)
