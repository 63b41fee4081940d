"""What a PDF's own text gains as the draft of its OCR. Run: python benchmarks/text_layer.py"""

import runpy
import time
from pathlib import Path
from statistics import median

from vlm import LLM, SamplingParams
from vlm.configs.settings import Settings
from vlm.inputs.documents import PageChoice, pages_of
from vlm.runners.ocr.matching import text_of

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples/make_report_pdf.py"))


def read(llm: LLM, image: bytes, prediction: str | None, max_tokens: int | None = None) -> tuple[str, float]:
    """Returns the answer and its seconds. After the first time, the page is in the prefix cache."""
    messages = [{"role": "user", "content": [{"type": "image", "image": image}, "Convert this page to docling."]}]
    start = time.perf_counter()
    (result,) = llm.chat(messages, SamplingParams(prediction=prediction, max_tokens=max_tokens), use_tqdm=False)
    return result.outputs[0].text, time.perf_counter() - start


def main() -> None:
    settings, pages = Settings(), pages_of(EXAMPLE["pdf"](EXAMPLE["PAGES"]), "report.pdf", PageChoice(), Settings())
    with LLM("granite-docling") as llm:
        for name, page in zip(("prose", "two columns", "a table"), pages, strict=True):
            image = page.render(settings, None).content
            expected, _ = read(llm, image, None)
            drafts = {
                "none": None,
                "its own": text_of(page.words(settings).words),
                "another page's": text_of(pages[page.index - 1].words(settings).words),
            }
            runs = [{kind: read(llm, image, draft) for kind, draft in drafts.items()} for _ in range(5)]
            assert all(text == expected for run in runs for text, _ in run.values())
            first_token = median(read(llm, image, None, 1)[1] for _ in range(3))
            decoding = {kind: round(median(run[kind][1] for run in runs) - first_token, 2) for kind in drafts}
            print(f"Seconds after the first token of {name}, by draft: {decoding}")


if __name__ == "__main__":
    main()
