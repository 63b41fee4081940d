"""The flags that several commands share."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

if TYPE_CHECKING:
    from vlm.inputs.documents import PageChoice

job_option = partial(typer.Option, rich_help_panel="Jobs")
_remote_option = partial(typer.Option, rich_help_panel="Another process's engine")


def _text_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise typer.BadParameter(f"'{name}' is not a text encoding. Try cp1252, gbk or shift_jis.") from None
    return name


Overwrite = Annotated[bool, job_option("--overwrite", help="Start again, and replace files that are in the way.")]
DryRun = Annotated[bool, job_option("--dry-run", help="Check every row without loading the weights.")]
Pages = Annotated[str | None, job_option("--pages", metavar="PAGES", help="Of each document, as in 1-3,7,10-.")]
Detail = Annotated[
    Literal["low", "high", "auto"], typer.Option(help="low looks at a small copy of each image, and is much faster.")
]
System = Annotated[str | None, typer.Option("--system", metavar="TEXT", help="A system message.")]
Effort = Annotated[
    str | None,
    typer.Option("--reasoning-effort", metavar="LEVEL", help="For a thinking model: none, low, medium or high."),
]


@dataclass(frozen=True)
class JobFlags:
    """What a job reads, and where its rows go."""

    inputs: Annotated[
        list[str] | None,
        job_option(
            "--input", metavar="INPUT", help="A folder, glob, image, video, PDF, table or text file, or -. Repeatable."
        ),
    ] = None
    output: Annotated[
        Path | None,
        job_option(
            "--output", "-o", metavar="FILE", help="A .jsonl, .csv, .xlsx or .parquet file. Running again resumes."
        ),
    ] = None
    keep_columns: Annotated[bool, job_option("--keep-columns", help="Copy each row's own fields to the output.")] = (
        False
    )
    pages: Pages = None
    dpi: Annotated[int | None, job_option(min=10, max=1200, metavar="N", help="For PDF pages. Default: 150.")] = None
    encoding: Annotated[
        str | None,
        job_option(metavar="NAME", parser=_text_encoding, help="Of text that is not UTF-8: cp1252, gbk, ..."),
    ] = None
    sheet: Annotated[str | None, job_option(metavar="NAME", help="Of a workbook. Default: each that has rows.")] = None
    image_columns: Annotated[
        list[str] | None,
        job_option("--image-column", metavar="NAME", help="The column with the images, or none. Repeatable."),
    ] = None
    per: Annotated[
        Literal["page", "document", "chunk"] | None,
        job_option(help="What a row is: a page, a whole document, or a chunk of a text file."),
    ] = None
    limit: Annotated[
        int | None, job_option(min=1, metavar="N", help="Run only so many rows, spread over the input.")
    ] = None
    overwrite: Overwrite = False
    dry_run: DryRun = False

    def page_choice(self) -> "PageChoice":
        from vlm.inputs.documents import PageChoice, parse_pages

        return PageChoice(parse_pages(self.pages) if self.pages else (), self.dpi or PageChoice.dpi)


@dataclass(frozen=True)
class RemoteFlags:
    """Whose engine a command uses, if not its own."""

    keep_alive: Annotated[
        str | None, _remote_option(metavar="TIME", help="Leave the engine running for later calls: 10m.")
    ] = None
    server: Annotated[str | None, _remote_option(metavar="URL", help="Use the engine of a running vlm serve.")] = None
    api_key: Annotated[str | None, _remote_option(metavar="KEY", help="The server's key. Or set VLM_API_KEY.")] = None
