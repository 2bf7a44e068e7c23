"""The primitives of JAX's that run a kernel or foreign code. JAX neither exports them nor marks them as such."""

import re

_CUDNN = """dot_product_attention_bwd dot_product_attention_fwd dot_product_attention_fp8_bwd
    dot_product_attention_fp8_fwd scaled_matmul""".split()

# These run code that was written or compiled for the dtypes that they were traced with. Most claim to take any dtype
# until they are compiled for their device, so tracing them with other dtypes wouldn't find them.
KERNELS = frozenset(
    """buffer_callback call_exported call_tf cudnn_fusion custom_partitioning ffi_call mosaic_gpu_p mpmd_map
    pallas_call pure_callback rnn_bwd rnn_fwd scaled_dot tpu_custom_call triton_kernel_call""".split()
).union(_CUDNN, (f"{name}_wrapper" for name in _CUDNN))

# A call of foreign code in StableHLO. Custom calls also serve as annotations, which compute nothing.
FOREIGN_CALL = re.compile(r"custom_call @(?!Sharding|SPMD|LayoutConstraint|annotate_|xla\.sdy)")
