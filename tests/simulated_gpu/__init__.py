"""A simulated NVIDIA machine, on which the product takes every GPU branch with real values.

Tensors say that they are on `cuda` and keep their values on the CPU. The simulation refuses what CUDA refuses, replays
graphs on the memory that they captured, and runs NCCL's collectives over gloo. Triton launches are checked, but their
values come from the plain kernels; `tests/kernels` executes the compiled code. It says nothing about speed.

It patches PyTorch for good, so it lives in processes of its own: `Machine.environment` starts it in any Python process.
"""
