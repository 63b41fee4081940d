"""Rewrites 300 Chinese sentences with a text model, written as for vLLM. Only the import differs.

python examples/vllm_style.py /path/to/a/llama/model
"""

import itertools
import sys
import time

from vlm import LLM, SamplingParams

# The opening is the same in every prompt, so the prefix cache computes it once.
OPENING = "你是一位细心的编辑。请把下面的句子改写得更加通顺，不要改变原来的意思。\n句子："
WHO = ["我", "我们", "老师", "同学们", "小猫"]
WHEN = ["今天", "昨天", "春天", "周末", "早上", "晚上"]
WHAT = ["散步", "看书", "学习", "爬山", "看花", "听雨", "喝茶", "画画", "唱歌", "钓鱼"]

sentences = [f"{who}{what}{when}在公园。" for who, when, what in itertools.product(WHO, WHEN, WHAT)]
prompts = [f"{OPENING}{sentence}\n改写：" for sentence in sentences]

llm = LLM(model=sys.argv[1], tokenizer_mode="slow")
params = SamplingParams(temperature=0.7, top_p=0.9, presence_penalty=1.0, stop="</s>", max_tokens=2048)

start = time.perf_counter()
outputs = llm.generate(prompts, params, use_tqdm=True)
seconds = time.perf_counter() - start

rewritten = [None] * len(sentences)
for output in outputs:
    rewritten[int(output.request_id)] = output.outputs[0].text

for sentence, answer in zip(sentences, rewritten, strict=True):
    print(f"{sentence} -> {answer!r}")
tokens = sum(len(output.outputs[0].token_ids) for output in outputs)
print(f"{len(outputs)} prompts, {tokens} new tokens, {tokens / seconds:.1f} tokens/s")
