"""Checks and times the GPU path in one go, and prints one table. See docs/gpu.md."""
