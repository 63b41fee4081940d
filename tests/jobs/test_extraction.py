"""Questions about whole documents, schemas in prompts, fields' probabilities, samples, and comparing two runs."""

import csv
import json
import math
from pathlib import Path

import pytest

from tests.support.helpers import noise
from vlm.core.json_fields import describe_schema, field_probabilities

ITEMS = {"const": {"shop": "Oak", "items": [{"name": "tea", "price": 2.5}, {"name": "jam", "price": 4}]}}
FIXED = ["--schema", json.dumps(ITEMS), "--max-tokens", 200]


def lines(*rows):
    return "\n".join(map(json.dumps, rows)).encode()


def test_one_question_of_all_pages(job):
    Path("docs").mkdir()
    noise(0).save("docs/a.pdf", save_all=True, append_images=[noise(1), noise(2)])
    (whole,), (part,) = (job("Who?", "--file", "docs/a.pdf", "--json", *more).rows for more in ([], ["--pages", "1-2"]))
    (row,) = job("Who?", "--input", "docs", "--per", "document").rows
    assert (row["id"], row["text"], row["usage"]) == ("a.pdf", whole["text"], whole["usage"])
    assert part["usage"]["prompt_tokens"] < whole["usage"]["prompt_tokens"]
    done = job("Who?", "--file", "docs/a.pdf", "--max-images-per-prompt", 2)
    assert (done.code, "max_images_per_prompt" in done.err) == (2, True)


def test_the_model_is_told_the_schema(job):
    schema = {"properties": {"paid": {"type": "boolean", "description": "Is it\npaid?"}}, "required": ["paid"]}
    told = "Answer in JSON with these fields:\n- paid (boolean): Is it paid?"
    flags = ["--schema", json.dumps(schema | {"type": "object"}), "--max-tokens", 30]
    (expected,) = job(f"Read.\n\n{told}", *flags, "--json", "--no-schema-prompt").rows
    assert job("Read.", *flags, "--json").rows == job("--input", "-", *flags, stdin=b"Read.").rows == [expected]
    (scored,) = job("Read.", *flags, "--json", "--logprobs", 0).rows
    start = scored["text"].index(value := json.dumps(scored["json"]["paid"]))
    chance = math.exp(sum(token["logprob"] for token in scored["logprobs"][start : start + len(value)]))
    assert ("logprobs" in expected, expected["field_probabilities"]) == (False, {"paid": round(chance, 4)})


def test_a_schema_that_refers_to_itself_is_described_once():
    node = {"properties": {"name": {"enum": ["a", "é"]}, "parts": {"type": "array", "items": {"$ref": "#"}}}}
    assert describe_schema(node).splitlines()[1:] == ['- name (one of "a", "é")', "- parts (array)"]


def test_each_value_gets_the_probability_of_its_own_tokens():
    pieces = {'{"a": ': 0.1, "1": 0.5, "2": 0.8, ', "b": [{"c": "': 0.1, 'x,\\"': 0.9, '"}]}': 0.5}
    ends = [len("".join(list(pieces)[: n + 1])) for n in range(len(pieces))]
    found = field_probabilities("".join(pieces), list(zip(ends, pieces.values(), strict=True)))
    assert found == {"a": 0.4, "b.0.c": 0.45}


def test_wrong_fields_tolerance_and_groups(job):
    items = [{"name": "tea", "price": 2.51}, {"name": "jam", "price": 4}]
    rows = lines(
        {"prompt": "a", "kind": "x", "truth": {"shop": "Oak", "items": items}},
        {"prompt": "b", "kind": "y", "truth": {"shop": "Oaks"}},
    )
    flags = ["--input", "-", *FIXED, "--expect", "truth"]
    assert [row["wrong_fields"] for row in job(*flags, stdin=rows).rows] == [["items.0.price"], ["shop"]]
    for tolerance in ("0.01", "1%"):
        done = job(*flags, "--tolerance", tolerance, "--by", "Kind", stdin=rows)
        table = [line.split() for line in done.err.splitlines() if line.startswith(("x ", "y "))]
        assert table == [["x", "1", "0", "100.0%", "1.000"], ["y", "0", "1", "0.0%", "0.750"]]
        assert "ANLS 0.917" in done.err


def test_line_items_become_rows(job):
    for _ in range(2):
        assert job("--input", "-", *FIXED, "--rows-from", "items", "-o", "out.csv", stdin=b"a\nb").code == 0
        with Path("out.csv").open(encoding="utf-8-sig") as file:
            rows = [(row["id"], row["item"], row["shop"], row["items.name"]) for row in csv.DictReader(file)]
        assert rows == [(name, *item) for name in "12" for item in (("1", "Oak", "tea"), ("2", "Oak", "jam"))]


def test_a_sample_is_spread_out_and_costs_no_answer(job):
    Path("in.txt").write_text("\n".join("abcdefghi"))
    flags = ["--input", "in.txt", "-o", "out.jsonl"]
    job(*flags, "--limit", 3)
    assert [json.loads(line)["id"] for line in Path("out.jsonl").read_text().splitlines()] == ["1", "4", "7"]
    assert "6 succeeded, 3 done before" in job(*flags).err
    before = Path("out.jsonl").read_text()
    assert (job(*flags, "--limit", 2).code, Path("out.jsonl").read_text()) == (0, before)


@pytest.mark.parametrize("ending", ["jsonl", "csv", "xlsx", "parquet"])
def test_compare(job, cli, ending):
    Path("a.csv").write_text("id,prompt,label\nup,p,dog\ndown,p,cat\nboth,p,owl\ngone,p,cat\n")
    Path("b.csv").write_text("id,prompt,label\nup,p,dog\ndown,p,cat\nboth,p,owl\n")
    job("--input", "a.csv", "--regex", "cat", "--expect", "label", "-o", f"a.out.{ending}")
    job("--input", "b.csv", "--regex", "dog", "--expect", "label", "-o", "b.jsonl")
    done = cli("compare", f"a.out.{ending}", "b.jsonl")
    change = '\t"cat" -> "dog"'
    expected = [f"worse\tdown{change}", f"better\tup{change}", f"changed\tboth{change}", 'removed\tgone\t"cat"']
    assert done.out.splitlines() == expected
    assert cli("compare", f"a.out.{ending}", f"a.out.{ending}").out == ""
    assert "not a result row" in cli("compare", "a.csv", "b.jsonl").err
