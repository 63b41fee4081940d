"""How well `vlm ocr` reads, and whether it doubts the right blocks."""
