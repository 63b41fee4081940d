version: 1
extends: qwen2.5-vl-7b
description: For receipts
prompt: Read this receipt.
engine: {max_seqs_per_batch: 64, Max-Model-Len: 16384, max_cache_size: 4G, enable_prefix_cache: "no", dtype: half}
processor: {max_pixels: 1003520}
sampling: {temperature: 0, max_tokens: 1024, stop: [END], logit_bias: {5: -1}}
server: {port: 8080, served_model_name: receipts}
pooling: {method: mean}
per_device:
  npu: {block_size: 128}
