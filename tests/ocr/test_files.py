import json
import re
import runpy
import subprocess
from pathlib import Path

import pytest

from tests.support.helpers import ROOT, VLM, noise, run_process, wait_until

EXAMPLE = runpy.run_path(str(ROOT / "examples/make_report_pdf.py"))


@pytest.fixture
def ocr(cli, tiny_qwen, tmp_path, monkeypatch):
    """The model is made to end each page after three letters."""
    monkeypatch.chdir(tmp_path)
    Path("scans/old").mkdir(parents=True)
    noise(0).save("scans/a.pdf", save_all=True, append_images=[noise(1)])
    noise(2).save("scans/old/b.png")
    end = json.loads((tiny_qwen / "tokenizer.json").read_text())
    end = next(token["id"] for token in end["added_tokens"] if token["content"] == "<|im_end|>")
    flags = ["--min-tokens", 3, "--allowed-token-ids", f"65,66,67,{end}", "--logit-bias", json.dumps({end: 100})]
    return lambda *more: cli("ocr", "-m", tiny_qwen, *flags, *more)


def bare(text):
    """Leaves out the page markers, and the doubts about a random model's words."""
    return re.sub(r"\A<!--.*?-->\n\n|(\n\n|\\n\\n)?<!--.*?-->", "", text)


def written(folder):
    return {path.relative_to(folder).as_posix(): bare(path.read_text()) for path in Path(folder).rglob("[!.]*.*")}


def test_a_file_for_each_document_and_another_format_without_the_model(ocr):
    noise(3).save("scans/a.png")
    noise(4).save("b.jpg")
    assert ocr("scans", "b.jpg", "--dry-run", "-o", "out").code == 0
    assert not Path("out").exists()
    assert ocr("scans", "b.jpg", "-o", "out").code == 0
    files = written("out")
    assert {name: len(text.split()) for name, text in files.items()} == {
        "a.pdf.md": 2,
        "a.png.md": 1,
        "old/b.md": 1,
        "b.md": 1,
    }
    assert bare(ocr("scans/a.pdf", "b.jpg").out) == f"{files['a.pdf.md']}\n{files['b.md']}"
    assert "5 done before" in ocr("scans", "b.jpg", "-o", "out", "--to", "json", "--no-text-layer").err
    assert [page["markdown"] for page in json.loads(written("out")["a.pdf.json"])["pages"]] == files["a.pdf.md"].split()
    assert ocr("scans/*/*.png", "-o", "one.html").code == 0
    assert f"<p>{files['old/b.md'].strip()}</p>" in Path("one.html").read_text()


def test_a_page_that_fails_or_is_cut_short_is_marked_in_place(ocr):
    Path("scans/c.pdf").write_bytes(b"%PDF-1.7 and no more")
    assert ocr("scans", "-o", "out").code == 1
    assert written("out")["c.md"].startswith("> **Page 1 failed: ")
    assert "**" not in written("out")["a.md"]
    for _ in range(2):  # also when nothing is left to do
        assert ocr("scans/a.pdf", "--max-tokens", 3, "-o", "cut").code == 1
        assert [line[:12] for line in written("cut")["a.md"].split("\n\n")[1::2]] == ["> **Page 1 i", "> **Page 2 i"]


def test_no_file_of_the_users_is_replaced_unasked(ocr):
    Path("out").mkdir()
    Path("out/a.md").write_text("Mine")
    assert (ocr("scans", "-o", "out").code, ocr("scans", "-o", "out", "--dry-run").code) == (2, 2)
    assert ocr("scans", "-o", "out", "--overwrite").code == 0
    Path("out/a.md").write_text("Corrected")
    assert (ocr("scans", "-o", "out").code, written("out")["a.md"]) == (0, "Corrected")
    noise(9).save("scans/a.pdf")
    done = ocr("scans", "-o", "out")
    assert (done.code, "has been edited" in done.err, written("out")["a.md"]) == (1, True, "Corrected")
    assert "was made with prompt" in ocr("scans", "-o", "out", "-p", "Read {this}.").err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("scans -o one.md", "Name a folder"), ("gone.pdf", "no file"), ("scans --regex a", "free answer")],
)
def test_what_is_refused(ocr, flags, cause):
    done = ocr(*flags.split())
    assert (done.code, cause in done.err) == (2, True)


@pytest.mark.full
def test_the_example_on_real_weights_killed_and_rerun(tmp_path):
    (tmp_path / "report.pdf").write_bytes(EXAMPLE["pdf"](EXAMPLE["PAGES"]))
    command = [VLM, "ocr", "report.pdf", "--output", "out", "--max-seqs-per-batch", "1"]
    process = subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE)
    wait_until(lambda: any(b"doctag" in path.read_bytes() for path in tmp_path.glob("out/.ocr.vlm*")), 600)
    process.kill()
    process.wait()
    done = run_process(*command, cwd=tmp_path)
    assert (done.returncode, "done before" in done.stderr, "succeeded" in done.stderr) == (0, True, True)
    *blocks, table = bare(text := (tmp_path / "out/report.md").read_text()).strip().split("\n\n")
    left, right = ([f"## {title}", body] for title, body in (EXAMPLE["LEFT"], EXAMPLE["RIGHT"]))
    assert blocks[:-2] == ["## Harbour report", *EXAMPLE["PROSE"], *left, *right]
    header, _, *rows = (tuple(map(str.strip, line.split("|")[1:-1])) for line in table.splitlines())
    assert (header, *rows) == EXAMPLE["TABLE"]
    assert run_process(VLM, "ocr", "report.pdf", "--no-text-layer", cwd=tmp_path).stdout == text


def test_another_document_of_the_same_name_is_refused_and_a_moved_one_is_not(ocr):
    Path("2024").mkdir()
    noise(7).save("2024/a.pdf")
    noise(7).save("2024/a.png")
    ocr("scans/a.pdf", "-o", "out")
    before = written("out")
    for other in ("2024/a.pdf", "2024/a.png"):
        done = ocr(other, "-o", "out")
        assert (done.code, "has the text of" in done.err, written("out")) == (2, True, before)
    Path("scans").rename("moved")
    assert "2 done before" in ocr("moved/a.pdf", "-o", "out").err


def test_fewer_pages_or_a_damaged_source_leave_a_file_whole(ocr):
    ocr("scans/a.pdf", "-o", "out")
    before = written("out")
    assert (ocr("scans/a.pdf", "-o", "out", "--pages", 2).code, written("out")) == (0, before)
    Path("scans/a.pdf").write_bytes(Path("scans/a.pdf").read_bytes()[:300])
    assert (ocr("scans/a.pdf", "-o", "out").code, written("out")) == (1, before)
    noise(0).save("scans/a.pdf")  # it really has one page now
    assert (ocr("scans/a.pdf", "-o", "out").code, len(written("out")["a.md"].split())) == (0, 1)


def test_cut_pages_are_read_again_with_more_room_and_overwrite_forgets_no_other_document(ocr):
    assert "3 pages: 3 cut short" in ocr("scans", "-o", "out", "--max-tokens", 3).err
    assert "3 pages: 3 succeeded" in ocr("scans", "-o", "out").err
    assert ocr("scans/a.pdf", "-o", "out", "-p", "Else.", "--overwrite").code == 0
    assert "was made with prompt" in ocr("scans", "-o", "out").err
    Path("scans/a.pdf").unlink()
    assert "1 done before" in ocr("scans", "-o", "out").err
