version: 1
description: Reads one region. Ask "Text Recognition:", "Table Recognition:" and so on.
model: zai-org/GLM-OCR
prompt: "Text Recognition:"
engine:
  max_model_len: 32768
ocr:
  prompt: "Text Recognition:"
  format: markdown
  dpi: 200
sampling: {repetition_penalty: 1.1}
