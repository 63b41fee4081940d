"""Runs requests to their end."""
