version: 1
description: A small general model.
model: thisisiron/Ovis2-2B-hf
