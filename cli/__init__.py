"""Flags in, text out. A command imports what it needs when it runs, so that --help stays quick."""
