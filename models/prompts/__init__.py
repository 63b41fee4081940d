"""Turns requests into token ids and pixels: tokenizers, chat templates and preprocessors."""
