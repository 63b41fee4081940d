version: 1
description: One image, with no vision tower. Needs torchvision.
model: adept/fuyu-8b
prompt: Generate a coco-style caption.
engine:
  prompt_format: fuyu
