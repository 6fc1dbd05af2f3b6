"""Measurements that the manual quotes. Run each as `python -m tests.benchmarks.NAME`."""
