"""`vlm ps`"""

from typing import Annotated

import typer

from vlm.cli.console import write_json, write_table
from vlm.cli.options import command
from vlm.core.text import count, format_size


@command()
def ps(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """List the engines that --keep-alive left running."""
    from vlm.frontend.keep_alive import kept_engines

    engines = kept_engines()
    if as_json:
        write_json(engines, indent=2)
        return
    rows = []
    for one in engines:
        state = (
            f"in use by {count(one['commands'], 'command')}" if one["commands"] else f"ends in {one['seconds_left']} s"
        )
        known = [one["model"], ", ".join(one["devices"]), format_size(one["memory_bytes"]), state]
        rows.append([str(one["pid"]), *(known if one["model"] else ["", "", known[2], "does not answer"])])
    write_table(["PID", "Model", "Device", "Memory", "State"], rows)
