"""Reads pages with known text, and prints word error, cell accuracy and how well the doubts fit the mistakes.

Run: python -m benchmarks.ocr [OPTIONS] [-- FLAGS OF vlm ocr]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

from pypdfium2 import PdfDocument

from benchmarks.ocr.pages import made_pages
from benchmarks.ocr.scoring import Part, docling_parts, our_parts, score

Case = tuple[str, Path, list[Part]]  # a condition, a file of one page, and its truth
_PUBLIC = {
    "2305.03393v1-pg9": [1],
    "amt_handbook_sample": [1],
    "code_and_formula": [1, 2],
    "picture_classification": [1, 2],
    "redp5110_sampled": [8, 9, 11],
    "table_mislabeled_as_picture": [1],
}
_HEADER = "Pages | Word error | Right cells | Wrong blocks marked | Right blocks marked | Wrong numbers unmarked"


def own_cases(folder: Path, seed: int) -> list[Case]:
    cases = []
    for condition, name, content, truth in made_pages(seed):
        (folder / name).write_bytes(content)
        cases.append((condition, folder / name, truth))
    return cases


def public_cases(folder: Path, data: Path) -> list[Case]:
    """Copies each page into a PDF of its own."""
    cases = []
    for name, numbers in _PUBLIC.items():
        truth = json.loads((data / f"groundtruth/{name}.json").read_text())
        for number in numbers:
            if not (path := folder / f"{name}-{number}.pdf").exists():
                (copy := PdfDocument.new()).import_pages(PdfDocument(data / f"sources/{name}.pdf"), [number - 1])
                copy.save(path)
            cases.append(("public", path, list(docling_parts(truth, number))))
    return cases


def row(name: str, counts: Counter[str]) -> str:
    if not counts["words"]:
        return f"| {name}, {counts['pages']} | {counts['with_text']} with text | | | | |"
    marked = (f"{counts[f'{kind}, marked']} of {counts[kind]}" for kind in ("wrong", "right"))
    shares = f"{counts['edits'] / counts['words']:.1%}", f"{counts['right cells'] / max(1, counts['cells']):.1%}"
    return f"| {name}, {counts['pages']} | {' | '.join((*shares, *marked))} | {counts['unmarked numbers']} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--folder", type=Path, help="Keep the pages, the readings and a report here.")
    parser.add_argument("--public", type=Path, help="docling's tests/data/pdf, of which ten pages are read instead.")
    parser.add_argument("--docling", type=Path, help="Also score the JSON that docling has written here.")
    parser.add_argument("flags", nargs="*")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        (pages := (folder := given.folder or Path(temporary)) / "pages").mkdir(parents=True, exist_ok=True)
        cases = public_cases(pages, given.public) if given.public else own_cases(pages, given.seed)
        flags = ["--to", "json", "--output", folder / "read", "--report", folder / "report.html", *given.flags]
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "vlm", "ocr", pages, *flags])
        seconds, totals = time.perf_counter() - start, defaultdict[str, Counter[str]](Counter)
        for condition, path, truth in cases:
            page = json.loads((folder / "read" / f"{path.stem}.json").read_text())["pages"][0]
            totals[condition].update(score(our_parts(page), truth))
            if given.docling:
                theirs = json.loads((given.docling / f"{path.stem}.json").read_text())
                totals["docling"].update(score(list(docling_parts(theirs, 1)), truth))
    print(f"| {_HEADER} |\n{'|---' * 6}|", *(row(*pair) for pair in totals.items()), sep="\n")
    print(f"\n{seconds / sum(bool(case[2]) for case in cases):.1f} seconds for each page with text, start-up included.")


if __name__ == "__main__":
    main()
