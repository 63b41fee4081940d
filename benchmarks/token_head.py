"""What a multi-token head gains on one stream. Run: python benchmarks/token_head.py [SHARE_RIGHT [LAYERS]]

The model has Qwen3.5-4B's shape and random weights, in 9 GB of TMPDIR. Such a head is never right. So it does all its
work, and then a share of its guesses is replaced by the token that an engine without speculation chose.
"""

import json
import sys
import time
from pathlib import Path
from random import Random
from unittest.mock import patch

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from vlm import LLM, SamplingParams
from vlm.configs.settings import Settings
from vlm.engine.model_proposers import ModelProposer
from vlm.runners.bench.lineup import with_random_weights

ROUNDS, TOKENS = 3, 64


def add_head(folder: Path) -> None:
    """Its layer is a copy of the model's first that has full attention."""
    index = json.loads((path := folder / "model.safetensors.index.json").read_text())
    layer, head = "model.language_model.layers.3.", {}
    for name, file in index["weight_map"].items():
        if name.startswith(layer):
            head[name.replace(layer, "mtp.layers.0.")] = safe_open(folder / file, "pt").get_tensor(name)
    norm = head["mtp.layers.0.input_layernorm.weight"]
    head |= {f"mtp.{name}.weight": norm.clone() for name in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")}
    head["mtp.fc.weight"] = (torch.randn(len(norm), 2 * len(norm)) / len(norm) ** 0.5).to(norm.dtype)
    save_file(head, folder / "model-head.safetensors", {"format": "pt"})
    path.write_text(
        json.dumps(index | {"weight_map": index["weight_map"] | dict.fromkeys(head, "model-head.safetensors")})
    )


def timed(llm: LLM, prompt: str) -> tuple[list[int], float]:
    # The penalty leaves nothing that could be copied, so that only the head drafts.
    params = SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True, presence_penalty=2, repetition_penalty=9)
    began = time.perf_counter()
    return llm.generate(prompt, params, use_tqdm=False)[0].outputs[0].token_ids, time.perf_counter() - began


def main(share: str = "0.75", layers: str = "") -> None:
    random, guess, answer = Random(0), ModelProposer._guess, []

    def rigged(proposer, logits):
        right = answer[min(proposer._generated + len(proposer._expected), TOKENS - 1)]
        return right + (random.random() >= float(share)), guess(proposer, logits)[1]

    with with_random_weights(Settings("Qwen/Qwen3.5-4B"), int(layers) if layers else None) as settings:
        add_head(Path(settings.model))
        plain, drafting = (LLM(settings.model, enable_speculation=on, max_model_len=1024) for on in (False, True))
        print("| Round | Tokens a second | With the head | Gain | Steps | Same answer |\n" + "|---" * 6 + "|")
        for number in range(1 + ROUNDS):
            answer[:], alone = timed(plain, prompt := f"{number}: a story")
            before = drafting.stats()
            with patch.object(ModelProposer, "_guess", rigged):
                tokens, seconds = timed(drafting, prompt)
            steps = drafting.stats().steps - before.steps
            rates = f"{TOKENS / alone:.2f} | {TOKENS / seconds:.2f} | {alone / seconds:.2f}x"
            print(f"| {number or 'Cold'} | {rates} | {steps} | {tokens == answer} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
