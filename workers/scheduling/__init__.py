"""Decides what each step runs. Only rank 0 schedules, and it never touches a tensor."""
