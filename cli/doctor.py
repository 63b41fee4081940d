"""`vlm doctor`"""

from collections import Counter
from typing import Annotated

import typer

from vlm.cli.console import write, write_json
from vlm.cli.options import command
from vlm.core.errors import InputError, suggestion
from vlm.core.text import pairs
from vlm.core.version import versions

_KINDS = ("set-up", "kernels", "family", "speed")


@command()
def doctor(
    devices: Annotated[
        str, typer.Option("--devices", "--device", "-d", metavar="LIST", help="The devices to check, as for generate.")
    ] = "auto",
    only: Annotated[
        list[str] | None, typer.Option(metavar="KIND", help="Run only set-up, kernels, family or speed. Repeatable.")
    ] = None,
    time_limit: Annotated[
        int, typer.Option(min=1, metavar="SECONDS", help="Skip the checks that are left after this long.")
    ] = 290,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a line for each check.")] = False,
) -> None:
    """Check that this machine is set up, gives right answers, and is fast. It needs no network."""
    from vlm.runners.doctor.rounds import run_checks

    for kind in only or ():
        if kind not in _KINDS:
            raise InputError(f"Unknown check '{kind}'{suggestion(kind, _KINDS)} There are {', '.join(_KINDS)}.")
    results, installed = [], versions()
    if not as_json:
        write(f"{pairs(installed)}\n\n")
    for result in run_checks(devices, only or [], time_limit):
        results.append(result)
        if not as_json:
            write(f"{result['status']:<9}{result['device']:<8}{result['check']:<21}{result['detail']}\n")
            write("".join(f"{'':<9}warning: {message}\n" for message in result.get("warnings", ())))
    counts = Counter(result["status"] for result in results)
    has_passed = bool(counts["passed"]) and not counts["failed"]
    code = results[0].get("exit_code") or int(not has_passed)  # a device that is missing, or misspelt, has its own
    if as_json:
        checks = [{name: value for name, value in one.items() if name != "exit_code"} for one in results]
        write_json({"passed": has_passed, "versions": installed, "checks": checks}, indent=2)
    else:
        tally = ", ".join(f"{count} {status}" for status, count in counts.items())
        write(f"\n{tally}, in {sum(result['seconds'] for result in results):.0f} s.\n")
    raise typer.Exit(code)
