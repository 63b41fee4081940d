version: 1
description: Text embeddings only.
model: sentence-transformers/all-MiniLM-L6-v2
