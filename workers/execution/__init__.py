"""Runs the steps. Every rank does the same, on its own shard."""
