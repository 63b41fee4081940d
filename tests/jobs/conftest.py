import json

import pytest

from tests.support.helpers import noise


@pytest.fixture
def job(cli, tiny_qwen, tmp_path, monkeypatch):
    """Runs `vlm generate` in an empty folder. The result's `rows` are those on stdout."""
    monkeypatch.chdir(tmp_path)

    def run(*flags, **options):
        done = cli("generate", "-m", tiny_qwen, "--max-tokens", 5, *flags, **options)
        done.rows = [json.loads(line) for line in done.out.split("\n") if line]
        return done

    return run


@pytest.fixture
def photos(tmp_path):
    folder = tmp_path / "photos"
    for seed, name in enumerate(["a.png", "b 猫.JPG", "sub/c.webp"]):
        (folder / name).parent.mkdir(exist_ok=True)
        noise(seed).save(folder / name)
    return folder
