"""From what users hand over to clean images and messages. No torch."""
