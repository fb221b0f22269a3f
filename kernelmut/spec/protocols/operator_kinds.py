"""The bundled substrates by kind of operator, so that a protocol can treat those of a kind alike.

Names are listed and not matched by pattern: a user's `my_matmul` must not get sizes meant for our dimensions.
"""

KINDS: dict[str, tuple[str, ...]] = {
    kind: tuple(names.split())
    for kind, names in {
        "elementwise": """
            relu leaky_relu hardtanh sigmoid hard_sigmoid tanh swish gelu gelu_tanh softplus softsign elu selu
            swiglu geglu scalar_product diagonal_matmul""",
        "gpuemu-activation": """
            gpuemu_relu gpuemu_leaky_relu gpuemu_sigmoid gpuemu_tanh gpuemu_silu gpuemu_gelu gpuemu_elu""",
        "softmax": "softmax log_softmax softmax_train",
        "scan": "cumsum reverse_cumsum exclusive_cumsum masked_cumsum cumprod",
        "reduction": "sum_reduction mean_reduction max_reduction min_reduction argmax argmin",
        "loss": "mse_loss huber_loss hinge_loss kl_divergence triplet_loss",
        "cross-entropy": "cross_entropy_loss cross_entropy_train",
        "row-norm": "l1_norm l2_norm",
        "gpuemu-row-wise": "gpuemu_softmax gpuemu_l2_norm gpuemu_rms_norm",
        "fixed-width-norm": "layer_norm_train rms_norm_train",
        "image-norm": "rms_norm layer_norm frobenius_norm batch_norm instance_norm group_norm",
        "matmul": """
            matmul split_k_matmul strided_matmul matmul_at matmul_bt matmul_at_bt addmm matvec gpuemu_matmul
            symmetric_matmul upper_triangular_matmul lower_triangular_matmul""",
        "batched-matmul": "batched_matmul matmul_3d matmul_4d",
        "attention": "wide_attention flash_attention gpuemu_attention gpuemu_flash_attention",
        "embedding": "embedding rope",
        "sequence-conv": "causal_conv1d conv_decode_step",
        "conv-1d": "conv1d conv_transpose1d",
        "conv-2d": """
            conv2d conv2d_no_bias conv2d_unpadded conv2d_dilated depthwise_conv pointwise_conv separable_conv
            conv_transpose2d conv_transpose2d_strided""",
        "conv-3d": "conv3d conv_transpose3d conv_transpose3d_strided",
        "pool": "max_pool1d max_pool2d avg_pool1d avg_pool2d",
        "pool-3d": "max_pool3d avg_pool3d",
        "serving": "varlen_attention paged_attention kv_cache_write moe_routing moe_matmul",
        "quantised": "fp8_quantise fp8_matmul int8_quantise w4a16_matmul",
        # These serve lowered models, in fp32 only. Checkers treat them as they would a user's substrate.
        "model-part": """
            mish hard_swish exponential clamp scale_shift broadcast_add broadcast_multiply broadcast_divide
            broadcast_minimum masked_fill row_softmax row_log_softmax channel_softmax channel_logsumexp
            row_sum row_mean row_length row_logsumexp feature_norm linear lstm gru general_conv
            general_conv_transpose general_depthwise_conv""",
        # This kind overlaps the others. Apart from it, each substrate is in one kind.
        "rounds-once": """
            relu leaky_relu hardtanh gpuemu_relu gpuemu_leaky_relu diagonal_matmul embedding
            max_reduction min_reduction argmax argmin max_pool1d max_pool2d max_pool3d""",
    }.items()
}
