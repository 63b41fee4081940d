"""Loading, prompts and forward passes. The only folder that touches transformers."""

from vlm.models.packages import hide_broken_torchvision

hide_broken_torchvision()
