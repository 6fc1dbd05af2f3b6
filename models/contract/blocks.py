"""The unit of the KV cache, which the scheduler and the kernels agree on."""

BLOCK_SIZE = 16


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)
