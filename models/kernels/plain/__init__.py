"""Each kernel in plain PyTorch: the CPU path, and the reference for any other."""
