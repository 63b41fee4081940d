"""`vlm verify`"""

from dataclasses import replace
from typing import Annotated, Any

import typer

from vlm.cli.console import write, write_json, write_table
from vlm.cli.options import command
from vlm.configs.settings import Settings
from vlm.core.text import pairs


@command(Settings)
def verify(
    engine: dict[str, Any],
    tolerance: Annotated[
        float | None,
        typer.Option(min=0, metavar="X", help="The largest log-probability gap that passes. Default: by dtype."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Compare this model on this device with plain transformers in float32."""
    from vlm.configs.loader import load_settings
    from vlm.runners import verify as runner

    settings = replace(load_settings(engine), sampling={})
    if settings.devices != "auto" and "cpu_fallback" not in engine:
        settings = replace(settings, cpu_fallback=False)  # a pass on the CPU says nothing about the device asked for
    report = runner.verify(settings, tolerance)
    if as_json:
        write_json(report, indent=2)
    else:
        _show(report)
    if not report["passed"]:
        raise typer.Exit(1)


def _show(report: dict[str, Any]) -> None:
    lines = [report["engine"], *(f"{d['name']}. {pairs(d['operations'])}".rstrip(". ") for d in report["devices"])]
    write("\n".join([*lines, pairs(report["versions"])]) + "\n\n")
    rows = [
        [row["name"], f"{row['prompt_tokens']:,}", f"{row['agreeing']}/{row['steps']}", f"{row['largest_gap']:.2g}"]
        for row in report["inputs"]
    ]
    write_table(["Input", "Prompt tokens", "Top-1 agreement", "Largest gap"], rows)
    write("".join(f"Skipped {name}: {reason}\n" for name, reason in report["skipped"].items()))
    verdict = "Passed" if report["passed"] else "Failed"
    write(f"\n{verdict}: top-1 agreement {report['top1_agreement']:.1%}, and the largest log-probability gap is ")
    write(f"{report['largest_gap']:.2g}, where {report['tolerance']:g} is allowed.\n")
