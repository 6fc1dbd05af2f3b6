"""Tensor parallelism: who holds which slice, and the layers that compute on slices."""
