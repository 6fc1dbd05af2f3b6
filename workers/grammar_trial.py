"""A script that compiles the grammar on its standard input, and dies if that takes too much.

llguidance's own limits miss some schemas, and a thread that is compiling one cannot be stopped.
"""

import resource
import sys

CPU_SECONDS = 2
MEMORY_BYTES = 2**30


def main() -> None:
    from llguidance import LLMatcher, LLTokenizer

    grammar = sys.stdin.read()
    for kind, most in {
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_CPU: CPU_SECONDS,
        resource.RLIMIT_DATA: MEMORY_BYTES,
    }.items():
        resource.setrlimit(kind, (most, most))
    LLMatcher(LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()


if __name__ == "__main__":
    main()
