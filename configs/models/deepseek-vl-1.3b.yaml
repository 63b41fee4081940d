version: 1
description: A small general model.
model: deepseek-community/deepseek-vl-1.3b-chat
