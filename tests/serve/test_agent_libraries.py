"""The tool loops of pydantic-ai and langchain, with their defaults, in an environment of their own."""

import json

import pytest

from tests.support.helpers import ROOT, encoded, noise, run_process

pytestmark = pytest.mark.full


@pytest.mark.parametrize("library", ["pydantic_ai", "pydantic_ai_responses", "langchain"])
def test_an_image_a_call_its_result_and_a_streamed_answer(rigged, tmp_path, library):
    (tmp_path / "photo.png").write_bytes(encoded(noise(0)))
    python = ROOT / "build/agents/bin/python"
    done = run_process(python, ROOT / "tests/support/agents.py", library, f"{rigged.url}/v1", tmp_path / "photo.png")
    assert done.returncode == 0, done.stderr
    outcome = json.loads(done.stdout)
    assert (outcome["cities"], "".join(outcome["pieces"])) == (["Oslo"], "It is sunny in Oslo.")
