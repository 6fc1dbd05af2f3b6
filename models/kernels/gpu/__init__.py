"""Each kernel in Triton, with the signature and the result of its counterpart in `plain`.

No launch reads a tensor's values on the host, so all can be captured in a graph. No kernel is specialised on a number
that changes between steps, so a warm-up compiles all that serving needs. Sums are float32, and never TF32.
"""

from shardline.models.kernels import Kernel
from shardline.models.kernels.gpu import attention, elementwise, experts, products, sampling

TRITON: dict[str, Kernel] = {
    "add_rms_norm": elementwise.add_rms_norm,
    "experts": experts.experts,
    "fp8_matmul": products.fp8_matmul,
    "gated": elementwise.gated,
    "gemv": products.gemv,
    "paged_attention": attention.paged_attention,
    "rotate": elementwise.rotate,
    "rotate_and_store": elementwise.rotate_and_store,
    "sample": sampling.sample,
}
