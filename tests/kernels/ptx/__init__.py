"""Executes PTX, the portable assembly that Triton compiles a kernel to, in NumPy.

Triton's interpreter runs a kernel's Python source, so it cannot show what the compiler adds: shared memory, barriers,
asynchronous copies and tensor cores. This package runs those. It says nothing about speed, and it is not a GPU.

A launch is a grid of programs, a program is a few warps, and a warp is 32 lanes that run one instruction together.
Start reading at `launch.py`. `instructions.py` says where each opcode is handled, and where to add one.
NVIDIA's "Parallel Thread Execution ISA" defines them all.
"""
