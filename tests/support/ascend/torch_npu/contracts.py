"""The fused operations as Ascend documents them, with an assertion for each rule. None shares code with vlm."""

from itertools import pairwise

import torch

HALF = (torch.float16, torch.bfloat16)
state = None  # the stand-in's, with the SoC version


def npu_rms_norm(x, gamma, epsilon=1e-6):
    assert gamma.dtype == x.dtype and gamma.shape == x.shape[-1:] and x.numel()
    rstd = (x.float().pow(2).mean(-1, keepdim=True) + epsilon) ** -0.5
    return (x * rstd * gamma).to(x.dtype), rstd


def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    assert (x1.shape, x1.dtype) == (x2.shape, x2.dtype)
    return (*npu_rms_norm(x1 + x2, gamma, epsilon), x1 + x2)


def npu_rotary_mul(x, cos, sin, rotary_mode="half"):
    batch, tokens, heads, size = x.shape
    assert cos.shape == sin.shape == (1, tokens, 1, size) and x.dtype == cos.dtype == sin.dtype
    assert rotary_mode == "half" and size % 2 == 0 and size < 896 and max(batch, heads) < 1000
    return x * cos + torch.cat((-x[..., size // 2 :], x[..., : size // 2]), -1) * sin


def npu_swiglu(x, dim=-1):
    gate, up = x.chunk(2, dim)
    return gate * gate.sigmoid() * up


def npu_scatter_pa_kv_cache(key, value, key_cache, value_cache, slot_mapping, cache_mode="PA_NZ"):
    assert cache_mode == "Norm" and slot_mapping.dtype in (torch.int32, torch.int64)
    slots = slot_mapping.tolist()
    used = [slot for slot in slots if slot]  # a graph's padding all goes to slot 0, which nothing depends on
    assert len(set(used)) == len(used) and len(slots) == len(key) and min(slots) >= 0
    for new, cache in ((key, key_cache), (value, value_cache)):
        assert new.is_contiguous() and cache.is_contiguous() and new.dtype == cache.dtype and cache.ndim == 4
        cache.view(-1, *new.shape[1:])[slots] = new


def npu_fused_infer_attention_score(
    query, key, value, atten_mask=None, actual_seq_lengths=None, actual_seq_lengths_kv=None, block_table=None,
    num_heads=1, scale=1.0, pre_tokens=2**31 - 1, next_tokens=2**31 - 1, input_layout="BSH", num_key_value_heads=0,
    sparse_mode=0, block_size=0,
):  # fmt: skip
    tokens, heads, size = query.shape
    kv_heads = num_key_value_heads or heads
    assert input_layout == "TND" and size in (64, 128, 192, 256) and state.soc >= 220
    assert query.dtype == key.dtype == value.dtype and query.dtype in HALF
    assert all(x.is_contiguous() for x in (query, key, value))
    assert heads == num_heads <= 256 and heads % kv_heads == 0 and heads // kv_heads <= 64
    assert actual_seq_lengths[0] > 0 and actual_seq_lengths[-1] == tokens
    assert sorted(actual_seq_lengths) == list(actual_seq_lengths)
    assert len(actual_seq_lengths) == len(actual_seq_lengths_kv) <= 4096
    if block_table is None:
        assert key.shape[1:] == (kv_heads, size) and actual_seq_lengths_kv[-1] == len(key)
        stores = [(key[a:b], value[a:b]) for a, b in pairwise([0, *actual_seq_lengths_kv])]
    else:
        assert block_size in (128, 256, 384, 512) and key.shape[1:] == (block_size, kv_heads * size)
        assert block_table.dtype == torch.int32 and max(actual_seq_lengths_kv) <= block_table.shape[1] * block_size
        assert sum(-(-length // block_size) for length in actual_seq_lengths_kv) <= len(key)
        pairs = zip(block_table, actual_seq_lengths_kv, strict=True)
        stores = [[x[blocks].view(-1, kv_heads, size)[:length] for x in (key, value)] for blocks, length in pairs]
    if sparse_mode:
        assert sparse_mode in (3, 4) and atten_mask.dtype in (torch.bool, torch.int8, torch.uint8)
        assert torch.equal(atten_mask.bool(), torch.ones(2048, 2048, dtype=torch.bool).triu(1))
    else:
        assert atten_mask is None
    outputs = []
    for (a, b), (k, v) in zip(pairwise([0, *actual_seq_lengths]), stores, strict=True):
        k, v = (x.float().repeat_interleave(heads // kv_heads, 1) for x in (k, v))
        scores = torch.einsum("qhd,khd->hqk", query[a:b].float(), k) * scale
        back = torch.arange(len(k) - (b - a), len(k))[:, None] - torch.arange(len(k))
        if sparse_mode:
            scores.masked_fill_(
                back < 0 if sparse_mode == 3 else (back > pre_tokens) | (-back > next_tokens), -torch.inf
            )
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v))
    return torch.cat(outputs).to(query.dtype), torch.empty(0)


def npu_grouped_matmul(x, weight, group_list=None, split_item=0, group_type=None, group_list_type=0):
    (rows,), (matrices,) = x, weight
    assert (
        (split_item, group_type, group_list_type) == (2, 0, 1) and rows.dtype == matrices.dtype and rows.dtype in HALF
    )
    assert (
        group_list.dtype == torch.int64 and len(group_list) == len(matrices) <= 1024 and group_list.sum() == len(rows)
    )
    assert rows.is_contiguous() and (matrices.is_contiguous() or matrices.transpose(1, 2).is_contiguous())
    return [torch.cat([part @ matrix for part, matrix in zip(rows.split(group_list.tolist()), matrices, strict=True)])]


def npu_incre_flash_attention(
    query, key, value, actual_seq_lengths=None, block_table=None, num_heads=1, scale_value=1.0, input_layout="BSH",
    num_key_value_heads=0, block_size=0,
):  # fmt: skip
    (batch, tokens, width), kv_heads = query.shape, num_key_value_heads or num_heads
    size = width // num_heads
    assert input_layout == "BSH" and tokens == 1 and batch <= 256 and size <= 512 and block_size % 16 == 0
    assert query.dtype == key.dtype == value.dtype == torch.float16 and key.shape[1:] == (block_size, kv_heads * size)
    assert block_table.dtype == torch.int32 and len(block_table) == len(actual_seq_lengths) == batch
    assert sum(-(-length // block_size) for length in actual_seq_lengths) <= len(key)
    outputs = []
    for q, blocks, length in zip(query, block_table, actual_seq_lengths, strict=True):
        k, v = (x[blocks].view(-1, kv_heads, size)[:length].float() for x in (key, value))
        scores = torch.einsum("hgd,khd->hgk", q.view(kv_heads, -1, size).float(), k) * scale_value
        outputs.append(torch.einsum("hgk,khd->hgd", scores.softmax(-1), v).reshape(1, width))
    return torch.stack(outputs).to(query.dtype)


def npu_convert_weight_to_int4pack(weight):
    assert weight.dtype == torch.int32 and weight.is_contiguous() and weight.shape[1] % 8 == 0 and state.soc >= 220
    assert weight.min() >= -8 and weight.max() <= 7
    return ((weight.unflatten(1, (-1, 8)) & 15) << torch.arange(0, 32, 4)).sum(-1).int()


def npu_weight_quant_batchmatmul(
    x, weight, antiquant_scale, antiquant_offset=None, quant_scale=None, quant_offset=None, bias=None,
    antiquant_group_size=0,
):  # fmt: skip
    if weight.dtype == torch.int32:
        weight = ((((weight[..., None] >> torch.arange(0, 32, 4)) + 8) & 15) - 8).flatten(1).to(torch.int8)
    (inputs, outputs), group = weight.shape, antiquant_group_size
    assert weight.dtype == torch.int8 and x.dtype == antiquant_scale.dtype and x.dtype in HALF
    assert x.shape[1:] == (inputs,) and max(inputs, outputs) <= 65535
    assert not group or (group % 32 == 0 and group < inputs and state.soc >= 220)
    assert antiquant_scale.shape == (-(-inputs // (group or inputs)), outputs)
    offset = torch.zeros_like(antiquant_scale) if antiquant_offset is None else antiquant_offset
    assert (offset.shape, offset.dtype) == (antiquant_scale.shape, x.dtype)
    offset, scale = (one.float().repeat_interleave(group or inputs, 0)[:inputs] for one in (offset, antiquant_scale))
    return (x.float() @ ((weight + offset) * scale)).to(x.dtype)


def npu_dynamic_quant(x):
    assert x.dtype in HALF and x.ndim > 1 and x.is_contiguous() and state.soc >= 220
    scales = x.float().abs().amax(-1) / 127
    return (x / scales[..., None]).nan_to_num().round().to(torch.int8), scales


def npu_quant_matmul(x1, x2, scale, pertoken_scale=None, output_dtype=None):
    assert x1.dtype == x2.dtype == torch.int8 and max(x2.shape) <= 65535 and state.soc >= 220
    assert x1.is_contiguous() and (x2.is_contiguous() or x2.T.is_contiguous())
    assert (scale.shape, pertoken_scale.shape) == (x2.shape[1:], x1.shape[:1])
    assert scale.dtype == pertoken_scale.dtype == torch.float32
    dtype = {5: torch.float16, 15: torch.bfloat16}[output_dtype]  # torch's numbers for them
    return ((x1.int() @ x2.int()) * scale * pertoken_scale[:, None]).to(dtype)
