"""Loading, prompts and forward passes. The only folder that touches transformers."""
