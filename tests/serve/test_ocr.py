"""OCR through Mistral's client, the command and Python, with a model that says what its prompt orders."""

import base64
import json
from pathlib import Path

import pytest
from mistralai.client import Mistral

from tests.ocr.pages import line, pdf, tag
from tests.support.server import refusal, serving
from vlm import SamplingParams

ANSWER = (
    tag("text", "It cost 13 euros.") + tag("picture", "", 100, 600, 300, 500) + tag("text", "Lost", top=99, bottom=80)
)
PAGE = line("It cost 18 euros.", 72, 760) + "0 0 1 rg 100 500 200 100 re f"
PDF = pdf(PAGE, "", PAGE)


@pytest.fixture(scope="module")
def reader(tiny_qwen, tmp_path_factory):
    config = tmp_path_factory.mktemp("reader") / "reader.yaml"
    ocr = {"format": "doctags", "prompt": f"SAY[[{ANSWER}]]", "dpi": 72}
    config.write_text(json.dumps({"version": 1, "model": str(tiny_qwen), "ocr": ocr}))
    with serving(config, rigged=True) as server:
        yield server


def test_mistrals_client(reader):
    client = Mistral(api_key="none", server_url=reader.url)
    document = {"type": "document_url", "document_url": f"data:application/pdf;base64,{base64.b64encode(PDF).decode()}"}
    first, blank = client.ocr.process(model="any", document=document, pages=[0, 1], include_image_base64=True).pages
    assert first.markdown.startswith("It cost 18 euros.\n\n![Figure](img-0-0.png)\n\nLost\n\n<!-- doubt: ")
    (image,) = first.images
    assert (image.top_left_x, image.bottom_right_y, image.image_base64[:14]) == (100, 342, "data:image/png")
    assert (blank.index, blank.markdown, blank.dimensions.width) == (1, "", 595)
    upload = client.files.upload(file={"file_name": "a.pdf", "content": PDF}, purpose="ocr")
    for given in ({"file_id": upload.id}, {"document_url": client.files.get_signed_url(file_id=upload.id).url}):
        assert [page.index for page in client.ocr.process(model="any", document=given, pages=[2]).pages] == [2]
    assert refusal(reader.post("/v1/ocr", document=document, pages=[7]))["param"] == "pages"
    assert "allowed" in refusal(reader.post("/v1/ocr", document={"document_url": f"file://{__file__}"}))["message"]


def test_the_command_saves_figures_counts_doubts_and_writes_a_report(reader, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a b.pdf").write_bytes(PDF)
    for _ in range(2):
        done = cli("ocr", "a b.pdf", "--server", reader.url, "-o", "out", "--report", "r.html")
        assert (done.code, "2 pages are doubtful" in done.err) == (0, True), done.err
        figures, text = sorted(Path("out/a b.figures").iterdir()), Path("out/a b.md").read_text()
        assert [f"![Figure](a%20b.figures/{path.name})" in text for path in figures] == [True, True]
        report = Path("r.html").read_text()
        assert report.index("page 3") < report.index("page 2")
        assert (report.count('class="marked"'), report.count("became &quot;18")) == (2, 2)


def test_python(qwen_llm):
    (result,) = qwen_llm.ocr(PDF, SamplingParams(max_tokens=2), pages="2-3", dpi=40)
    assert [(page["page"], bool(page["error"])) for page in result.pages] == [(2, False), (3, True)]
    assert "It cost 18 euros." in result.markdown()  # which the model has missed
