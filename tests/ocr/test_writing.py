"""What the model has read comes out whole in every format."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from tests.ocr.pages import AT, otsl, tag
from vlm.runners.ocr.answers import read_answer
from vlm.runners.ocr.blocks import Block, ReadPage
from vlm.runners.ocr.markup import as_markdown
from vlm.runners.ocr.writing import OcrResult


def document(*answers, markup="doctags", is_whole=True):
    pages = [ReadPage(read_answer(one, markup, is_whole=is_whole), n, (595, 842)) for n, one in enumerate(answers, 1)]
    return OcrResult("a", pages)


@pytest.mark.parametrize(
    ("answer", "text"),
    [
        (f"<doctag><text>{AT}If a < b and c > d, use <b>.</text></doctag>", "If a < b and c > d, use <b>."),
        (f"<text>{AT}Put <title> first, and </text> last.</text>", "Put <title> first, and </text> last."),
        (f"<doctag><text>{AT}One.</text><text>{AT}Cut sho</te", "One.\n\nCut sho"),
        (f"<otsl>{AT}<ched>a<ched>b<nl><fcel>1 < 2<ecel><nl><fcel>3<fcel>4", "a\tb\n1 < 2\t\n3\t4"),
        (f"<otsl>{AT}<ched>a<lcel><nl><fcel>1<fcel>2<nl><ucel><fcel>3<nl></otsl>", "a\ta\n1\t2\n1\t3"),
        (f"<ordered_list><list_item>{AT}One</list_item><list_item>{AT}Tw", "1. One\n\n2. Tw"),
        (f"<page_header>{AT}Running</page_header><paragraph>{AT}Body</paragraph>", "Body"),
        (f"<checkbox_selected>{AT}A</checkbox_selected><checkbox_unselected>{AT}B", "[x] A\n\n[ ] B"),
        (f"<checkbox_unselected>{AT}☑ A</checkbox_unselected><checkbox_unselected>{AT}☐ B", "[x] A\n\n[ ] B"),
        (f"<key_0>{AT}K<link_2></key_0><key_1>{AT}L</key_1><value_2>{AT}V</value_2>", "K\n\nV\n\nL"),
        (f"<document_index>{AT}<fcel>Pruning<fcel>3<nl></document_index>", "Pruning\t3"),
        (f"<picture>{AT}<logo><caption>{AT}A pear</caption></picture>", "[Figure]\n\nA pear"),
        (f"<text>{AT}5 m$^{{2}}$ of H$_{{2}}$O for $5 or $6</text>", "5 m² of H₂O for $5 or $6"),
        (f"<new_kind>{AT}Still text</new_kind>", "Still text"),
        ("Just words.", "Just words."),
    ],
)
def test_doctags_lose_no_text(answer, text):
    assert document(answer, is_whole=False).text() == text + "\n"


@given(st.text("ab12 *_`<>[]()#-+.!|~&;=\\", min_size=1).map(lambda text: " ".join(text.split())).filter(bool))
def test_words_that_look_like_markdown_render_as_themselves(text):
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    _, inline, _ = parser.parse(as_markdown(Block("text", text)))
    assert [(child.type, child.content) for child in inline.children] == [("text", text)]


def test_headings_side_by_side_go_to_their_columns():
    heads = [tag("section_header_level_1", text, x, 800, x + 200, 780) for x, text in ((10, "A"), (300, "B"))]
    bodies = [tag("text", text, x, 760, x + 200, 700) for x, text in ((10, "left"), (300, "right"))]
    assert document("".join(heads + bodies)).text().split() == ["A", "left", "B", "right"]


@pytest.mark.parametrize("markup", ["doctags", "markdown", "text"])
def test_a_pages_text_stays_text_in_html(markup):
    page = document("<script>x</script> <img src=x onerror=y>", markup=markup).html()
    assert ("<script" in page, "<img" in page, "&lt;img src=x" in page) == (False, False, True)


def test_markdown_answers_keep_their_tables():
    answer = '# T\n\n| a | b |\n|---|---|\n| 1 | 2 |\n\n<table><tr><td colspan="2">3</td></tr></table>'
    result = document(f"```markdown\n{answer}\n```", markup="markdown")
    assert result.markdown() == f"<!-- page 1 -->\n\n{answer}\n"
    assert all(part in result.html() for part in ("<td>2</td>", '<td colspan="2">3</td>'))
    assert result.text().split("\n\n") == ["T", "a\tb\n1\t2", "3\t3\n"]


def test_a_blank_document_is_empty_and_a_blank_page_keeps_its_marker():
    assert document("", "").markdown() == "\n"
    assert document("", tag("text", "So.")).markdown() == "<!-- page 1 -->\n\n<!-- page 2 -->\n\nSo.\n"


def test_paddleocrs_tables_are_converted():
    (page,) = document(otsl([["a", "b"], ["1", ""]]), markup="text").pages
    assert [block["rows"] for block in page["blocks"]] == [[["a", "b"], ["1", ""]]]


def test_a_paragraph_goes_on_over_a_page_break():
    pages = (
        tag("text", "It kept its time-") + tag("page_footer", "1"),
        tag("text", "table all year."),
        tag("text", "so"),
    )
    assert document(*pages).markdown().split("\n\n") == [
        "<!-- page 1 -->",
        "It kept its timetable <!-- page 2 -->all year.",
        "<!-- page 3 -->",
        "so\n",
    ]


@pytest.mark.parametrize(
    ("second", "is_joined"),
    [([["Kind", "Tonnes"], ["Salt", "7"]], True), ([["Salt", "7"]], True), ([["Port", "Dues"], ["Salt", "7"]], False)],
)
def test_a_table_goes_on_over_a_page_break(second, is_joined):
    first = tag("otsl", otsl([["Kind", "Tonnes"], ["Coal", "5"]]), top=300, bottom=60)
    text = document(first, tag("otsl", otsl(second))).text()
    assert (text == "Kind\tTonnes\nCoal\t5\nSalt\t7\n") is is_joined
