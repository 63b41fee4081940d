"""What the release dba745c stored opens, and resumes with nothing redone. It wrote the files in dba745c/."""

import json
import re
import shutil
from pathlib import Path

import openai
import pytest

from tests.serve.test_batches import ended, lines_of
from tests.support.server import serving
from vlm.models.loading.files import ModelFiles

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("dba745c"), tmp_path / "stored"))


def test_a_finished_job_on_a_folder_whose_longest_answer_met_the_old_default(cli):
    (files := ModelFiles(SMOLLM, None, False)).weights()
    Path("model").mkdir()
    for name in (
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
    ):
        Path("model", name).symlink_to(files.folder / name)
    command = "generate -m ./model --input rows.jsonl -o whole.csv --report whole.html --keep-columns --expect label"
    before = {name: Path(name).read_bytes() for name in ("whole.csv", "whole.csv.vlm", "whole.html")}
    assert b",length,,35,1024," in before["whole.csv"]
    assert "1 can run, 2 done before" in cli(*command.split(), "--max-tokens", 2000, "--dry-run").err
    assert "was made with model" in cli(*command.split(), "-m", SMOLLM, "--dry-run").err
    assert Path("whole.csv.vlm").read_bytes() == before["whole.csv.vlm"]
    for _ in range(2):
        done = cli(*command.split())
        assert (done.code, "3 done before" in done.err, Path("whole.csv").read_bytes()) == (
            0,
            True,
            before["whole.csv"],
        )
    assert [path.read_bytes() for path in Path().glob("*.vlm-old*")] == [before["whole.html"]]


def test_a_stopped_job_that_may_have_been_edited(cli):
    before = Path("stopped.jsonl").read_text()
    done = cli("generate", "-m", "smollm2-135m", "--input", "rows.jsonl", "-o", "stopped.jsonl", "--max-tokens", 3)
    assert (done.code, "1 succeeded, 2 done before" in done.err) == (0, True)
    assert Path("stopped.jsonl").read_text().splitlines()[::2] == before.splitlines()
    assert Path("stopped.jsonl.vlm-old").read_text() == before


def test_ocr_answers(cli):
    flags, before = (
        ["-m", "smolvlm-256m", "--detail", "low", "-p", "Describe this photo.", "--stop", ".", "-o", "md"],
        Path("md/scan.md").read_text(),
    )
    Path("other").mkdir()
    Path("other/scan.pdf").write_bytes(Path("scan.pdf").read_bytes() + b"\n")
    assert cli("ocr", "other/scan.pdf", *flags).code == 2
    assert "1 done before" in cli("ocr", "scan.pdf", *flags, "--pages", 2).err
    assert "2 done before" in cli("ocr", "scan.pdf", *flags, "--to", "text").err
    assert re.sub(r"<!--.*?-->", "", Path("md/scan.md").read_text()).split() == before.split()
    assert Path("md/scan.txt").read_text().split() == before.split()


def test_an_index_that_a_config_shaped(cli):
    search = ["search", "how to bake bread", "--index", "index.jsonl", "--top", 1]
    assert cli(*search).out == "2\t1.0000\n"
    assert "3 done before" in cli("embed", "-m", "first.yaml", "--input", "texts.txt", "-o", "index.jsonl").err
    Path("index.jsonl.vlm").unlink()
    assert cli(*search).out == "2\t1.0000\n"


def test_a_batch_that_was_half_done_stays_readable_to_both_keys():
    keys = ["--api-key", "one", "--api-key", "two"]
    with serving("smollm2-135m", "--batch-dir", Path("batches").absolute(), *keys) as server:
        for key in ("one", "two"):
            server.openai = openai.OpenAI(base_url=f"{server.url}/v1", api_key=key)
            server.http.headers["Authorization"] = f"Bearer {key}"
            (batch,) = server.openai.batches.list()
            answers = lines_of(server, ended(server, batch).output_file_id)
            assert [line["custom_id"] for line in answers] == ["n0", "n1", "n2", "n3"]
            assert json.loads(server.openai.files.content(batch.input_file_id).text.split("\n")[0])["custom_id"] == "n0"
        assert server.metric("request_success_total") == 2
