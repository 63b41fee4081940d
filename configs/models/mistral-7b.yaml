version: 1
description: Text only.
model: mistralai/Mistral-7B-Instruct-v0.3
