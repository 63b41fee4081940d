"""Engines that outlive the command that started them."""
