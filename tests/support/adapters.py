"""LoRA adapters with random weights, made and run by peft."""

import peft
import torch

from tests.support.reference import Reference


def make_adapter(base, folder, seed=0, spread=0.3, **config):
    """Saves an adapter, and returns a reference that has it applied."""
    torch.manual_seed(seed)
    plain = Reference(str(base))
    wrapped = peft.get_peft_model(plain.model, peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | config))
    for name, weight in wrapped.named_parameters():
        if "lora_" in name:
            weight.data.normal_(0, spread * weight[0].numel() ** -0.5)
        elif weight.requires_grad:
            weight.data += torch.randn_like(weight) * weight.std() * spread
    wrapped.eval().save_pretrained(folder, save_embedding_layers=False)
    return plain
