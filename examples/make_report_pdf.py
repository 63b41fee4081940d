"""Writes a three-page PDF to try `vlm ocr` on: prose, two columns, and a table. Run: python make_report_pdf.py FILE"""

import sys
import textwrap

PROSE = (
    "The harbour handled more cargo this year than in any year since the east channel was opened. Most of the growth "
    "came from timber and grain, which now arrive in larger ships and stay for a shorter time. The board thanks the "
    "pilots and the crane crews, who worked through an unusually stormy autumn without a serious accident.",
    "Dredging began in March and took six weeks. The ferry kept its timetable on all but four days, when the spring "
    "tides left too little water at the inner berth. Passengers were taken by bus to the outer pier on those days, "
    "and the operator has asked for a permanent shelter there before next winter.",
    "The new weighbridge has cut the average wait at the gate from nineteen minutes to seven. Drivers book a slot on "
    "the evening before, and a camera reads each number plate as the lorry arrives. Complaints from the houses on "
    "Quay Street about idling engines have almost stopped since the change was made.",
    "Next year the board will replace the oldest crane, repair the wall of the fish dock, and lay a cable so that "
    "ships at the main quay can switch off their generators. The work will be paid for from reserves, and the dues "
    "for vessels under twenty metres will stay as they are.",
)
LEFT = (
    "Safety",
    "Every member of staff took the new course on working near water. Ladders were added along the north wall, and "
    "all the life rings were replaced. There were three minor injuries during the year, which is two fewer than in "
    "the year before.",
)
RIGHT = (
    "Wildlife",
    "Terns nested on the old breakwater for the first time in a decade. The path was closed from May to July, and "
    "volunteers counted thirty young birds. Seals are often seen near the fish dock, and visitors are asked not to "
    "feed them.",
)
TABLE = (
    ("Cargo", "Ships", "Tonnes", "Change"),
    ("Timber", "48", "91,200", "+12%"),
    ("Grain", "35", "77,500", "+9%"),
    ("Gravel", "22", "40,300", "-4%"),
    ("Fish", "610", "8,900", "+1%"),
)


def line(text, x, y, size=11, font="Plain"):
    return f"BT /{font} {size} Tf {x} {y} Td ({text}) Tj ET\n"


def section(title, paragraphs, x=72, y=760, letters=88):
    drawn, y = line(title, x, y, 16, "Bold"), y - 28
    for paragraph in paragraphs:
        for text in textwrap.wrap(paragraph, letters):
            drawn, y = drawn + line(text, x, y), y - 15
        y -= 12
    return drawn


def table(rows, top):
    drawn = ""
    for number, row in enumerate(rows):
        for column, cell in enumerate(row):
            x, y = 72 + 112 * column, top - 24 * (number + 1)
            drawn += f"{x} {y} 112 24 re S\n" + line(cell, x + 8, y + 8, font="Plain" if number else "Bold")
    return drawn


def pdf(pages):
    fonts = "".join(
        f"/{name}<</Type/Font/Subtype/Type1/BaseFont/{font}>>"
        for name, font in (("Plain", "Helvetica"), ("Bold", "Helvetica-Bold"))
    )
    kids = " ".join(f"{3 + 2 * index} 0 R" for index in range(len(pages)))
    objects = ["<</Type/Catalog/Pages 2 0 R>>", f"<</Type/Pages/Count {len(pages)}/Kids[{kids}]>>"]
    for content in pages:
        own = f"/Contents {len(objects) + 2} 0 R/Resources<</Font<<{fonts}>>>>"
        objects.append(f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 595 842]{own}>>")
        objects.append(f"<</Length {len(content)}>>\nstream\n{content}\nendstream")
    text, places = "%PDF-1.7\n", "0000000000 65535 f \n"
    for number, body in enumerate(objects, start=1):
        places, text = f"{places}{len(text):010} 00000 n \n", f"{text}{number} 0 obj\n{body}\nendobj\n"
    size = len(objects) + 1
    return f"{text}xref\n0 {size}\n{places}trailer<</Root 1 0 R/Size {size}>>\nstartxref\n{len(text)}\n%%EOF\n".encode()


PAGES = (
    section("Harbour report", PROSE),
    section(LEFT[0], LEFT[1:], letters=40) + section(RIGHT[0], RIGHT[1:], x=315, letters=40),
    section("Cargo by kind", ["The table compares this year with the last."]) + table(TABLE, 705),
)

if __name__ == "__main__":
    with open(sys.argv[1], "wb") as file:  # noqa: PTH123
        file.write(pdf(PAGES))
