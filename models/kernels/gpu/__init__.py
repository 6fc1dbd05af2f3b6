"""Each kernel in Triton, with the signature and the result of its counterpart in `plain`.

No launch reads a tensor's values on the host, so all can be captured in a graph. No kernel is specialised on a number
that changes between steps, so a warm-up compiles all that serving needs. Sums are float32, and never TF32.
"""
