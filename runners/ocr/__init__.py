"""`vlm ocr`: documents in, one file for each out."""
