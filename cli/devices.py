"""`vlm devices`"""

from typing import Annotated

import typer

from vlm.cli.console import write, write_json, write_table
from vlm.cli.options import command
from vlm.core.text import format_size, pairs


@command()
def devices(as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False) -> None:
    """Show the devices that are present, and why the others are not."""
    from vlm.devices.select import survey

    found = survey()
    if as_json:
        write_json(found, indent=2)
        return
    rows = [
        [
            device["device"] + (" (auto)" if device["device"] == found["auto"] else ""),
            device["name"],
            f"{format_size(device['free_bytes'])} of {format_size(device['total_bytes'])}",
            ", ".join(device["dtypes"]),
            device["kernels"],
        ]
        for device in found["devices"]
    ]
    write_table(["Device", "Name", "Free memory", "Dtypes", "Kernels"], rows)
    notes = [f"{device['device']}: {device['note']}." for device in found["devices"] if device["note"]]
    notes += [
        f"{device['device']}: {pairs(device['operations'])}." for device in found["devices"] if device["operations"]
    ]
    for device in found["devices"]:
        if modes := [f"{flag} ({name})" for flag, name in device["faster_arithmetic"].items()]:
            notes.append(f"{device['device']}: the default is exact. The fastest is {', then '.join(modes)}.")
    notes += [f"No {kind}: {reason}." for kind, reason in found["missing"].items()]
    if notes:
        write("\n" + "\n".join(notes) + "\n")
