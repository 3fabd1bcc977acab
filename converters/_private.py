"""Private JAX names for cuDNN attention. The public form rounds the log-sum-exp to 16 bits."""

from jax._src.cudnn.fused_attention_stablehlo import MaskType, check_compute_capability
from jax._src.cudnn.fused_attention_stablehlo import dot_product_attention as cudnn_attention

__all__ = ["MaskType", "check_compute_capability", "cudnn_attention"]
