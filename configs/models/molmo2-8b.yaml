version: 1
description: Points at things. Needs torchvision.
model: allenai/Molmo2-8B
engine:
  max_model_len: 16384
