"""Turning, trying again and checking, on real pages with scripted answers."""

import io
import random

import PIL.Image
import pytest

from benchmarks.ocr import pages as made
from tests.ocr.pages import EXAMPLE, line, otsl, pdf, read, tag
from vlm.inputs.ink import Ink

SENTENCE = "The ferry took 1,204 people to the north pier in May."
PAGE = pdf(line(SENTENCE, 72, 760))
TABLE = [list(row) for row in EXAMPLE["TABLE"]]
TABLE_PAGE = pdf(EXAMPLE["table"](TABLE, 705))


def blocks(result):
    return result.pages[0]["blocks"]


def kinds(result):
    return [doubt["kind"] for block in blocks(result) for doubt in block["doubts"]]


def table(rows):
    return tag("otsl", otsl(rows), 70, 707, 522, 583)


@pytest.mark.parametrize("kind", [made.prose, made.columns, made.table, made.form])
@pytest.mark.parametrize(("turn", "skew"), [(0, 0), (90, -3), (180, 0), (270, 2)])
def test_a_scan_is_made_upright(kind, turn, skew):
    rng = random.Random(turn)
    guess = Ink(PIL.Image.open(io.BytesIO(made.scan(pdf(kind(rng)[0]), rng, turn, skew)))).guess()
    assert ((guess.pose.turn + turn) % 360, guess.pose.skew) == (0, pytest.approx(-skew, abs=0.3))


def test_a_sideways_pdf_is_turned_by_its_text_and_its_boxes_are_on_the_page_as_it_came():
    result, (shown,) = read(pdf("0 1 -1 0 842 0 cm\n" + line(SENTENCE, 72, 500)), tag("text", SENTENCE))
    assert (result.pages[0]["rotation"], PIL.Image.open(io.BytesIO(shown)).width > 1700) == (270, True)
    assert blocks(result)[0]["box"] == pytest.approx([0.56, 0.6, 0.58, 0.915], abs=0.02)


@pytest.mark.parametrize("drawn", ["", "0.3 g 0 0 9 842 re f", "0.93 g " + line(SENTENCE, 72, 760)])
def test_no_model_runs_on_a_blank_scan(drawn):
    result, shown = read(made.scan(pdf(drawn), random.Random(0)), "invented")
    assert (shown, result.text().strip(), result.pages[0]["error"]) == ([], "", None)


def test_one_small_word_is_not_blank_and_a_page_with_ink_is_never_empty_without_an_error():
    scan = made.scan(pdf(line("Paid", 300, 400, 9)), random.Random(0))
    assert "it has ink" in read(scan, "<doctag></doctag>")[0].pages[0]["error"]
    assert read(scan, tag("page_header", "Paid", 295, 410, 330, 395))[0].text() == "Paid\n"


def test_a_page_that_loops_is_read_in_parts():
    page, loop = pdf(line("Upper half", 72, 700) + line("Lower half", 72, 200)), ("<text>a a a", "repetition")
    result, shown = read(page, loop, tag("text", "Upper half"), tag("text", "Lower half"))
    assert (result.text(), len(shown), kinds(result)) == ("Upper half\n\nLower half\n", 3, [])
    result, shown = read(page, loop)
    assert (len(set(shown)), "a loop" in result.pages[0]["error"]) == (4, True)


@pytest.mark.parametrize(
    "answer",
    [SENTENCE.replace(*pair) for pair in (("1,204", "1,264"), ("1,204", "1.204"), ("north ", ""), ("ferry", "terry"))],
)
def test_the_text_layer_repairs_a_misreading(answer):
    (block,) = blocks(read(PAGE, tag("text", answer))[0])
    assert (block["text"], block["doubts"], len(block["repairs"]), block["confidence"]) == (SENTENCE, [], 1, 1)


def test_invented_and_missed_text_is_marked():
    page = pdf(line(SENTENCE, 72, 760) + line("Dues rose by 7 percent.", 72, 500))
    result, _ = read(page, tag("text", SENTENCE) + tag("text", "All is well", top=300, bottom=280))
    assert [block["text"] for block in blocks(result)] == [SENTENCE, "Dues rose by 7 percent.", "All is well"]
    assert kinds(result) == ["missed", "invented"]
    assert kinds(read(PAGE, tag("text", SENTENCE + " It then sank with 12 crates."))[0]) == ["invented"]


@pytest.mark.parametrize(
    "hidden",
    [
        "3 Tr " + line("secret", 72, 500),
        "1 g " + line("secret", 72, 500),
        line("secret", 72, 500) + "60 490 99 30 re f",
    ],
)
def test_text_that_cannot_be_seen_never_comes_out(hidden):
    assert "secret" not in read(pdf(line(SENTENCE, 72, 760) + hidden), tag("text", SENTENCE))[0].json()


@pytest.mark.parametrize("seed", range(12))
def test_a_spoilt_table_is_right_or_marked(seed):
    rng, rows = random.Random(seed), [row.copy() for row in TABLE]
    row, column = rng.randrange(1, 4), rng.randrange(1, 3)
    if seed % 4 == 0:
        rows[row][column] += "0"
    elif seed % 4 == 1:
        rows[row][column], rows[row + 1][column] = rows[row + 1][column], rows[row][column]
    elif seed % 4 == 2:
        rows[row] = [*rows[row][:column], *rows[row][column + 1 :], ""]
    else:
        del rows[row]
    (block,) = blocks(read(TABLE_PAGE, table(rows))[0])
    assert (block["rows"], block["doubts"], bool(block["repairs"])) == (TABLE, [], True)
    # A scanner's words are evidence only.
    (block,) = blocks(read(pdf(recognised(EXAMPLE["table"](TABLE, 705))), table(rows))[0])
    assert (block["rows"], bool(block["doubts"]), block["repairs"]) == (rows, True, [])


def recognised(drawn):
    """Most of its letters are invisible, as on a scan that has been through OCR."""
    return f"{drawn} 3 Tr {drawn} {drawn}"


def test_a_right_table_is_left_alone():
    (block,) = blocks(read(TABLE_PAGE, table(TABLE))[0])
    assert (block["rows"], block["doubts"], block["repairs"], block["confidence"]) == (TABLE, [], [], 1)


def test_a_scan_is_doubted_by_its_probabilities_and_by_ink_that_was_not_read():
    scan = made.scan(pdf(line(SENTENCE, 72, 760)), random.Random(0))
    assert kinds(read(scan, tag("text", SENTENCE))[0]) == []
    (block,) = blocks(read(scan, tag("text", SENTENCE), unsure=["1,204"])[0])
    assert (block["confidence"], '"1,204" (30%)' in block["doubts"][0]["message"]) == (0.3, True)
    scan = made.scan(pdf(line(SENTENCE, 72, 760) + line(SENTENCE, 72, 400)), random.Random(0))
    assert kinds(read(scan, tag("text", SENTENCE))[0]) == ["missed"]


def test_an_answer_in_markdown_is_checked_too():
    result, _ = read(PAGE, SENTENCE.replace("1,204", "**1,264**"), markup="markdown")
    assert SENTENCE.replace("1,204", "**1,204**") in result.markdown()


def test_boxes_that_are_a_line_off_cause_no_false_repair():
    items = ["Yes, at the national level", "Yes, at the regional level", "Yes, at the local level", "No"]
    page = pdf("".join(line(text, 72, 760 - 14 * n) for n, text in enumerate(items)))
    result, _ = read(
        page, "".join(tag("text", text, top=756 - 14 * n, bottom=744 - 14 * n) for n, text in enumerate(items))
    )
    assert [(block["text"], block["doubts"], block["repairs"]) for block in blocks(result)] == [
        (one, [], []) for one in items
    ]


def test_a_wrong_number_is_not_confirmed_by_its_like_elsewhere():
    page = pdf(line("4,180", 72, 760) + line("4,130", 72, 730))
    result, _ = read(page, tag("text", "4,130") + tag("text", "4,180", top=742, bottom=725))
    assert [block["text"] for block in blocks(result)] == ["4,180", "4,130"]


@pytest.mark.parametrize("tick", ["", "74 764 m 76 761 l 81 768 l S "])
@pytest.mark.parametrize("kind", ["checkbox_selected", "checkbox_unselected"])
def test_a_tick_is_checked_against_the_ink(tick, kind):
    scan = made.scan(pdf(f"72 759 10 10 re S {tick}" + line("Paid in full", 90, 760)), random.Random(0))
    assert kinds(read(scan, tag(kind, "Paid in full"))[0]) == ["differs"] * (
        bool(tick) != (kind == "checkbox_selected")
    )
