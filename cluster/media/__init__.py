"""Turns the files in a request into items, in processes that can be killed."""
