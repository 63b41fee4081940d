"""The words every layer shares. Plain data, with no torch."""
