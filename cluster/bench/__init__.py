"""Measures a server from the outside."""
