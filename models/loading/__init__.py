"""Finds the files of a model, and reads its weights."""
