"""Replicas on many machines, with Ray."""
