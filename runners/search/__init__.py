"""`vlm search`: an index, its hits, and an answer from them."""
