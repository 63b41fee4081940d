version: 1
description: Captions, OCR and boxes, chosen by a task token such as <OCR>.
model: florence-community/Florence-2-large
prompt: <MORE_DETAILED_CAPTION>
engine:
  prompt_format: florence
