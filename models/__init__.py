"""Models: their files, their prompts and their forward passes. `loader.ModelLoader` is the way in."""
