"""`vlm verify`"""

from dataclasses import replace
from typing import Annotated, Any

import typer

from vlm.cli.console import write, write_json, write_table
from vlm.cli.options import command
from vlm.configs.settings import Settings
from vlm.core.errors import SettingsError
from vlm.core.text import pairs


@command(Settings)
def verify(
    engine: dict[str, Any],
    name: Annotated[str | None, typer.Argument(metavar="[MODEL]", help="The same as --model.")] = None,
    shapes_only: Annotated[
        bool,
        typer.Option(
            "--shapes-only", help="Check only the config, tensor names, tokenizer and template. No weights are read."
        ),
    ] = False,
    tolerance: Annotated[
        float | None,
        typer.Option(min=0, metavar="X", help="The largest log-probability gap that passes. Default: by dtype."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Compare this model on this device with plain transformers in float32."""
    from vlm.configs.loader import load_settings

    if name is not None and engine.setdefault("model", name) != name:
        raise SettingsError("The model is given twice, as an argument and as --model.")
    if shapes_only and tolerance is not None:
        raise SettingsError("--tolerance cannot be used with --shapes-only, which computes nothing.")
    settings = replace(load_settings(engine), sampling={})
    if settings.devices != "auto" and "cpu_fallback" not in engine:
        settings = replace(settings, cpu_fallback=False)  # a pass on the CPU says nothing about the device asked for
    if shapes_only:
        from vlm.runners.verify_shapes import verify_shapes

        report = verify_shapes(settings)
    else:
        from vlm.runners import verify as runner

        report = runner.verify(settings, tolerance)
    if as_json:
        write_json(report, indent=2)
    elif shapes_only:
        write(
            "".join(
                f"{'ok' if row['passed'] else 'FAILED':7}{row['name']:10} {row['detail']}\n" for row in report["checks"]
            )
        )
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
