"""How one replica runs."""

import math
from dataclasses import dataclass
from typing import Literal

from shardline.models.contract.blocks import BLOCK_SIZE, blocks_for
from shardline.models.contract.prompt import Prompt

DType = Literal["auto", "float32", "bfloat16", "float16"]
Quantize = Literal["int8", "fp8"]
EncoderParallel = Literal["data", "tensor"]


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    """A limit that is None is chosen for the device."""

    model: str
    """A folder or a Hugging Face id."""
    version: str = ""
    """The commit or the fingerprint that the model had when it was declared. Empty means whichever is there."""
    tp: int = 1
    pp: int = 1
    dtype: DType = "auto"
    quantize: Quantize | None = None
    """The format that the decoder's weights are converted to as they load."""
    encoder_parallel: EncoderParallel = "data"
    random_weights: bool = False
    max_context: int | None = None
    """The most tokens in a prompt and its answer, if fewer than the model and the KV cache allow."""
    max_batch: int | None = None
    """The most requests that run at once."""
    step_tokens: int | None = None
    """The most decoder tokens in one step."""
    step_patches: int | None = None
    """The most tower tokens that a rank encodes in one step. One piece always fits."""
    cache_tokens: int | None = None
    """The size of the KV cache."""
    media_cache_bytes: int = 256 * 2**20
    """For encoded media on each rank, and again for pixels on rank 0."""
    gpu_memory_share: float = 0.9
    prefix_cache: bool = True
    cuda_graphs: bool = True
    triton_kernels: bool = True
    """If false, a GPU runs every kernel's plain PyTorch form."""
    symmetric_memory: bool = True
    """If false, GPUs use NCCL for every all-reduce."""
    stream_seconds: float = 0.03
    """Tokens that come faster than this share a message. An answer's first and last never wait."""

    @property
    def ranks(self) -> int:
        return self.tp * self.pp


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The limits that a started replica works to."""

    context: int
    batch: int
    step_tokens: int
    step_patches: int
    """Over all the ranks."""
    blocks: int
    media_rows: int
    """How many embeddings of encoded media the ranks keep."""
    adapter_values: float = math.inf
    """How many values of adapters each rank has room for."""

    def context_for(self, prompt: Prompt) -> int:
        """The most tokens in this prompt and its answer. A request must fit in the KV cache by itself."""
        return min(self.context, (self.blocks - 1 - blocks_for(prompt.cross_length)) * BLOCK_SIZE)
