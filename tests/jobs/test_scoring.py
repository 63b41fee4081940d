"""--expect and --min-accuracy. A regex with one match fixes what the random model answers."""

import csv
import json
from pathlib import Path

import pytest

from vlm.runners.generate.scoring import score
from vlm.runners.generate.values import Tolerance


def test_labels_get_a_confusion_table_and_a_correction_needs_no_new_answer(job):
    Path("in.csv").write_text("Prompt;Label\none;cat\ntwo; CAT \nthree;dog\nfour;\n")
    flags = ["--input", "in.csv", "--choice", "cat", "--expect", "Label", "-o", "out.jsonl", "--report", "r.html"]
    done = job(*flags, "--min-accuracy", 0.7)
    rows = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    assert (done.code, [row["correct"] for row in rows]) == (1, [True, True, False, None])
    assert "Accuracy 66.7% (2 of 3); 1 row had no expected answer." in done.err
    assert [line.split() for line in done.err.splitlines() if line.startswith(("cat", "dog"))] == [
        ["cat", "2"],
        ["dog", "1"],
    ]
    page = Path("r.html").read_text()
    assert page.index("three") < page.index("Expected: dog") < page.index(">one<")
    assert "Model: " in page
    Path("in.csv").write_text("Prompt;Label\none;cat\ntwo;cat\nthree;cat\nfour;cat\n")
    done = job(*flags, "--min-accuracy", 1)
    assert (done.code, "4 done before. Accuracy 100.0%" in done.err) == (0, True)


def test_text_has_a_character_error_rate_and_a_failed_row_is_wrong(job):
    lines = [{"prompt": "a", "truth": "abcd"}, {"prompt": "b", "truth": "abXde"}, {"image": "gone", "truth": "z"}]
    done = job(
        "--input",
        "-",
        "--regex",
        "abcd",
        "--max-tokens",
        9,
        "--expect",
        "truth",
        stdin="\n".join(map(json.dumps, lines)).encode(),
    )
    assert [(row["expected"], row["correct"]) for row in done.rows] == [("abcd", True), ("abXde", False), ("z", False)]
    assert "Accuracy 33.3% (1 of 3), character error rate 30.0%, ANLS 0.533." in done.err


def test_a_schema_is_scored_by_field_and_its_fields_become_columns(job):
    schema = {"const": {"total": 12.5, "text": "=1+1", "shop": {"name": "Oak"}}}
    Path("in.csv").write_text('prompt,Total,text\na,"12,50",=1+1\nb,12,=1+1\n')
    flags = ["--schema", json.dumps(schema), "--max-tokens", 99, "--expect", "total", "--expect", "text"]
    done = job("--input", "in.csv", *flags, "--keep-columns", "-o", "out.csv")
    assert ["total", "1", "1", "50.0%"] in map(str.split, done.err.splitlines())
    with Path("out.csv").open(encoding="utf-8-sig") as file:
        header, first, second = csv.reader(file)
    assert header[7:] == [
        "more",
        "total",
        "json.text",
        "shop.name",
        "expected",
        "correct",
        "wrong_fields",
        "prompt",
        "input.Total",
        "input.text",
        *(f"field_probabilities.{name}" for name in ("total", "text", "shop.name")),
    ]
    assert (first[8:11], first[12], second[12]) == (["12.5", "'=1+1", "Oak"], "True", "False")


def test_photos_in_a_folder_for_each_label(job, photos):
    done = job("--input", photos, "--choice", "sub", "--expect", "folder")
    assert [(row["expected"], row["correct"]) for row in done.rows] == [("photos", False)] * 2 + [("sub", True)]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--expect lable", "did you mean 'label'"),
        ("--min-accuracy 0.5", "need --expect"),
        ("--expect label --min-accuracy 90", "range"),
        ("--expect label --expect prompt", "only with --schema"),
    ],
)
def test_what_cannot_be_scored_is_refused(job, flags, cause):
    Path("in.csv").write_text("prompt,label\na,b\n")
    done = job("--input", "in.csv", *flags.split())
    assert (done.code, cause in done.err) == (2, True)


def test_no_labels_never_pass_a_guard(job):
    Path("in.csv").write_text("prompt,label\na,\n")
    assert job("--input", "in.csv", "--expect", "label", "--min-accuracy", 0.5).code == 1


@pytest.mark.parametrize(
    ("answer", "expected", "is_right"),
    [
        ({"a": 1200.5, "b": [1, "X"]}, '{"A": "1,200.50", "b": [1.0, "x"]}', True),
        ({"a": True, "b": None}, {"a": "TRUE", "b": ""}, True),
        ({"zip": "1234"}, {"zip": "01234"}, False),
        ({"a": [1]}, {"a": [1, 2]}, False),
        ({"a": 1}, {"b": 1}, False),
        (None, {"a": None}, False),
    ],
)
def test_one_column_may_hold_the_whole_answer(answer, expected, is_right):
    assert score({"json": answer, "error": None}, {"truth": expected}, Tolerance())["correct"] is is_right


@pytest.mark.parametrize(
    ("answer", "expected", "is_right"),
    [
        ("1", "1,000", False),
        ("1000", "1,000", True),
        (32.4, "$32.40", True),
        ("32.40 USD", "$32.4", True),
        ("€32.40", "$32.40", False),
        ("1234.5", "1.234,50\xa0€", True),
        ("1 234", 1234, True),
        (-32.4, "($32.40)", True),
        ("\u22125", -5, True),
        ("5", "-5", False),
        (0.15, "15%", True),
        ("15", "15 %", True),
        ("7", "007", False),
        ("March 5th, 2024", "2024-03-05", True),
        ("5 Mar 2024", "05.03.2024", True),
        ("25/03/2024", "2024-03-25 00:00:00", True),
        ("2024年3月5日", "2024/03/05", True),
        ("03/05/2024", "2024-03-05", False),
        ("2024-05-03", "2024-03-05", False),
        ("Caf\u00e9", "Cafe\u0301", True),
        ("ＡＢ１", "ab1", True),
        ("2²", "22", False),
        ("Oslo", ["Christiania", "oslo"], True),
        ("Oslo", '["Christiania", "Oslo"]', True),
        ("Rome", ["Christiania", "Oslo"], False),
    ],
)
def test_values_are_compared_as_values(answer, expected, is_right):
    assert score({"text": answer, "error": None}, {"label": expected}, Tolerance())["correct"] is is_right


def test_an_empty_or_nan_label_is_none(job):
    labels = ["NaN", '"nan"', "null", "[]", '" "', '["a", "b"]']
    lines = "".join(f'{{"prompt": "Hi", "label": {label}}}\n' for label in labels)
    done = job("--input", "-", "--choice", "b", "--expect", "label", stdin=lines.encode())
    assert [row["correct"] for row in done.rows] == [None] * 5 + [True]
