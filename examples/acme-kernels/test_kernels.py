import acme_kernels
import torch

from conformance.api import kernel_tests


def paged_attention(
    query, key_cache, value_cache, block_table, seq_lens, query_start, scale, window=None
):
    tensors = query, key_cache, value_cache, block_table, seq_lens, query_start
    return acme_kernels.attend(*tensors, scale=scale, window=window or 2**30)


def write_kv_cache(key, value, key_cache, value_cache, slots):
    acme_kernels.store(key_cache, key, slots)
    acme_kernels.store(value_cache, value, slots)


# Triton's interpreter cannot compute in bfloat16.
LIMITS = {"dtypes": [torch.float16, torch.float32], "takes": {"dim": [32, 64, 128]}}

test_attention = kernel_tests("paged_attention", paged_attention, **LIMITS)
test_cache = kernel_tests("write_kv_cache", write_kv_cache, **LIMITS)
