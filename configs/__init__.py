"""The settings, their sources, and the shipped model configs."""
