version: 1
description: A cross-encoder, for the server's rerank and score routes.
model: cross-encoder/ms-marco-MiniLM-L6-v2
