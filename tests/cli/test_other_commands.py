import json

import pytest
import yaml

import vlm
from tests.support.helpers import SMOLVLM
from vlm.devices.cpu.library import compiled_versions


def test_version_and_bare_command(cli):
    assert cli("--version").out == f"vlm {vlm.__version__}\n"
    bare = cli()
    assert (bare.code, bare.out, "Commands:" in bare.err) == (2, "", True)
    assert "generate" in cli("generat").err


def test_devices(cli):
    found = json.loads(cli("devices", "--json").out)
    cpu = found["devices"][-1]
    assert (cpu["device"], cpu["kernels"]) == ("cpu", (*compiled_versions(), "reference")[0])
    assert 0 < cpu["free_bytes"] <= cpu["total_bytes"]
    table = cli("devices").out
    assert cpu["kernels"] in table
    assert all(reason in table for reason in found["missing"].values())


def test_models(cli):
    assert {row["name"] for row in json.loads(cli("models", "--json").out)} > {"qwen2.5-vl-7b", "smolvlm-256m"}
    assert SMOLVLM in cli("models").out
    resolved = yaml.safe_load(cli("models", "qwen2.5-vl-7b").out)
    assert (resolved["processor"], resolved["engine"]["enable_prefix_cache"]) == ({"max_pixels": 1003520}, True)
    assert "did you mean 'qwen2.5-vl-7b'" in cli("models", "qwen2.5-vl").err


@pytest.mark.parametrize("name", ["generate", "ocr", "serve", "embed", "search", "chat"])
def test_help_fits_a_screen_and_help_all_has_the_rest(cli, name, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    short, whole = (cli(name, flag).out for flag in ("--help", "--help-all"))
    assert len(short.splitlines()) <= 50
    assert ("--block-size" in short, "--block-size" in whole, "--help-all" in short) == (False, True, True)
    assert ("Default: granite-docling" in " ".join(short.split())) == (name == "ocr")


@pytest.mark.parametrize(
    ("flags", "kind", "code"),
    [
        ("--nothing", "invalid_settings", 2),
        ("-m ./gone", "invalid_settings", 2),
        ("-d cuda --no-cpu-fallback", "device_error", 3),
    ],
)
def test_json_gets_an_error_row_on_every_failure(cli, flags, kind, code):
    done = cli("generate", "Hi", "--json", *flags.split())
    row = json.loads(done.out)
    assert (done.code, row["text"], row["error"]["type"]) == (code, None, kind)
