"""From Markdown to chunks, hits and a cited answer."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vlm.inputs.chunks import chunks_of
from vlm.runners.search.answering import support
from vlm.runners.search.matrix import open_matrix

TEXT = """<!-- page 1 -->

# Harbour

## Ferry

It sails at noon <!-- page 2 -->and at six.

<!-- doubt: Not this. -->

## Dues

```
# no heading
```
"""


def chunks(path, content):
    path.write_bytes(content)
    return [(chunk.heading, chunk.pages, chunk.text) for chunk in chunks_of(path, path.name, None)]


@pytest.mark.parametrize("content", [TEXT.encode(), TEXT.replace("\n", "\r\n").encode("utf-16")])
def test_chunks_have_their_headings_and_pages(tmp_path, content):
    assert chunks(tmp_path / "a.MD", content) == [
        ("Harbour > Ferry", (1, 2), "It sails at noon and at six."),
        ("Harbour > Dues", (2,), "```\n# no heading\n```"),
    ]


@pytest.mark.parametrize("content", [b"", b"\xef\xbb\xbf", b" \r\n\r\n", b"<!-- page 1 -->\n"])
def test_a_blank_document_has_no_chunks(tmp_path, content):
    assert chunks(tmp_path / "a.md", content) == []


@given(st.lists(st.sampled_from(["word ", "End. ", "\n", "\n\n", "猫" * 150, "x" * 1500, "12,5 " * 60]), max_size=12))
def test_chunks_lose_nothing_and_stay_short(tmp_path_factory, pieces):
    found = chunks(tmp_path_factory.getbasetemp() / "a.txt", "".join(pieces).encode())
    assert re.sub(r"\s", "", "".join(text for *_, text in found)) == re.sub(r"\s", "", "".join(pieces))
    assert all(len(text) < 1500 and text.count("猫") <= 200 for *_, text in found)


def test_each_part_of_a_long_table_has_its_header(tmp_path):
    table = "| Kind | Tonnes |\n|---|---|\n" + "".join(f"| Salt | {n} |\n" for n in range(100))
    found = [text.splitlines() for *_, text in chunks(tmp_path / "a.md", table.encode())]
    assert len(found) > 1
    assert ({lines[0] for lines in found}, sum(len(lines) - 2 for lines in found)) == ({"| Kind | Tonnes |"}, 100)


@pytest.mark.parametrize("index", ["v.jsonl", "v.csv", "v.parquet"])
def test_a_hit_shows_its_text_and_page(cli, tiny_text, tmp_path, monkeypatch, index):
    monkeypatch.chdir(tmp_path)
    Path("md").mkdir()
    Path("md/a.md").write_text(TEXT)
    Path("md/blank.md").touch()
    Path("md/b.json").write_text(json.dumps({"source": "b.pdf", "pages": [{"page": 4, "markdown": "Terns nest."}]}))
    assert cli("embed", "-m", tiny_text, "--input", "md", "-o", index).code == 0
    assert (
        cli("search", "Terns nest.", "--index", index, "--top", 1).out
        == "b.json#chunk=1\t1.0000\tb.pdf, page 4\tTerns nest.\n"
    )
    assert "cross-encoder" in cli("search", "Terns", "--index", index, "--reranker", tiny_text).err


def test_an_answer_cites_the_passages_that_have_its_words():
    hits = [{"text": text} for text in ("The ferry is red.", "The ferry took 1,204 people.", "Seals were seen.")]
    assert support("How many took the ferry?", "It took 1204 people.", hits) == ([hits[1]], [])
    assert support("Were seals seen on the red ferry?", "1,204", hits) == ([hits[1]], [])
    assert support("Who steers?", "The passages never name anyone.", hits) == ([], [])
    assert support("How many took the ferry?", "99", hits) == ([], ["99"])


def test_the_matrix_is_never_stale_or_misread(tmp_path):
    index, cache, vectors = (
        tmp_path / "v.jsonl",
        tmp_path / "v.jsonl.vlm-matrix",
        np.random.default_rng(0).normal(size=(1200, 8)),
    )
    for prefix in "ab":  # the same size
        index.write_text(
            "".join(json.dumps({"id": f"{prefix}{n}", "embedding": list(v)}) + "\n" for n, v in enumerate(vectors))
        )
        cosines = vectors @ vectors[7] / np.linalg.norm(vectors, axis=1)
        for spoil in (lambda: None, lambda: None, lambda: cache.write_bytes(cache.read_bytes()[:-5])):
            spoil()
            assert [hit["id"] for hit in open_matrix(index).nearest(vectors[7], 5)] == [
                f"{prefix}{n}" for n in np.argsort(-cosines)[:5]
            ]


@pytest.mark.full
def test_real_models_rerank_and_answer(cli, tmp_path):
    (tmp_path / "a.md").write_text(TEXT + "\n<!-- page 3 -->\n\n## Birds\n\nVolunteers counted thirty young terns.\n")
    cli("embed", "-m", "minilm", "--input", tmp_path / "a.md", "-o", index := tmp_path / "v.jsonl")
    done = cli("search", "How many terns were counted?", "--index", index, "--rerank", "--answer", "smolvlm-500m")
    assert re.fullmatch(r"(?is).*(thirty|30).*\n\nSource: a.md, page 3\n", done.out)
