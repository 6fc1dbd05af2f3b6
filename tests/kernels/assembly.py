"""Reads facts that decide a kernel's speed from its compiled code, which needs no GPU.

Triton compiles a kernel through its own GPU dialect (TTGIR) to PTX, and NVIDIA's assembler turns that into machine code
(SASS). The assembler allots the registers and orders the loads, so only SASS shows spills and loads in flight.
"""

import re
import subprocess
import tempfile

from triton import knobs

LABEL = re.compile(r"(?P<label>\.L_x_\d+):")
INSTRUCTION = re.compile(r"\s+/\*[0-9a-f]+\*/\s+(?:@\S+\s+)?(?P<opcode>[A-Z][\w.]*)(?P<operands>.*)")
BRANCH_TARGET = re.compile(r"\.L_x_\d+")
STREAMED_LOAD = re.compile(r"LDG\.E\.EF\.(64|128)")
"""A load of 8 or 16 bytes from global memory with the policy `evict_first`, which is how `gemv` reads weights."""


def spilled_bytes(kernel):
    """Return how many bytes of each thread's values did not fit its registers."""
    usage = _read_binary(kernel, knobs.nvidia.cuobjdump.path, "--dump-resource-usage")
    return int(re.search(r"STACK:(\d+)", usage)[1])


def streaming_loop(kernel):
    """Return the opcodes of the innermost loop with a streamed load. A loop ends by branching to an earlier label."""
    opcodes, labels, loops = [], {}, []
    for line in _read_binary(kernel, knobs.nvidia.nvdisasm.path, "--print-code").splitlines():
        if match := LABEL.match(line):
            labels[match["label"]] = len(opcodes)
        elif match := INSTRUCTION.match(line):
            opcodes.append(match["opcode"])
            target = BRANCH_TARGET.search(match["operands"])
            if match["opcode"].startswith("BRA") and target and target[0] in labels:
                loops.append(opcodes[labels[target[0]] :])
    return min((loop for loop in loops if any(map(STREAMED_LOAD.match, loop))), key=len)


def streamed_loads_in_flight(opcodes):
    """Return the most streamed loads that are issued with no multiplication between them.

    A thread runs on after a load, until an instruction needs the loaded value.
    """
    most = in_flight = 0
    for opcode in opcodes:
        if STREAMED_LOAD.match(opcode):
            in_flight += 1
            most = max(most, in_flight)
        elif opcode.startswith(("FFMA", "FMUL")):
            in_flight = 0
    return most


def copies_left_pending(kernel):
    """Return, for each wait in the innermost loop, how many groups of copies to shared memory it leaves on their way.

    A wait that leaves none stops the arithmetic until the copies that were issued last have arrived.
    """
    innermost = kernel.asm["ttgir"].rpartition("scf.for")[2].partition("scf.yield")[0]
    return [int(count) for count in re.findall(r"async_wait.*num = (\d+)", innermost)]


def _read_binary(kernel, tool, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(kernel.asm["cubin"])
        binary.flush()
        return subprocess.run([tool, option, binary.name], capture_output=True, text=True, check=True).stdout
