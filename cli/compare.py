"""`vlm compare`"""

import json
import logging
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

from vlm.cli.console import write, write_json
from vlm.cli.options import command
from vlm.core.errors import shorten
from vlm.core.text import count

logger = logging.getLogger(__name__)


@command()
def compare(
    before: Annotated[Path, typer.Argument(metavar="BEFORE", help="A job's output, in any format.")],
    after: Annotated[Path, typer.Argument(metavar="AFTER", help="The output of another run on the same rows.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON row for each.")] = False,
) -> None:
    """List the rows that changed between two runs, and which got better or worse."""
    from vlm.runners.generate import comparing

    rows = list(comparing.compare(*(comparing.read_answers(path.expanduser()) for path in (before, after))))
    for row in sorted(rows, key=lambda row: comparing.OUTCOMES.index(row["outcome"])):
        if row["outcome"] != "same":
            write_json(row) if as_json else write(f"{row['outcome']}\t{row['id']}\t{_change(row)}\n")
    counts = Counter(row["outcome"] for row in rows)
    logger.info(
        "%s: %s.",
        count(len(rows), "row"),
        ", ".join(f"{counts[name]:,} {name}" for name in comparing.OUTCOMES if counts[name]),
    )


def _change(row: dict[str, Any]) -> str:
    def shown(*values: Any) -> str:
        return " -> ".join(shorten(json.dumps(value, ensure_ascii=False), 100) for value in values)

    if fields := row.get("fields"):
        return "; ".join(f"{name}: {shown(*pair)}" for name, pair in fields.items())
    return shown(*(row[side] for side in ("before", "after") if row[side] is not None))
