"""`vlm bench`"""

from contextlib import nullcontext
from typing import Annotated, Any, Literal

import typer

from vlm.cli.console import write, write_json, write_table
from vlm.cli.options import command
from vlm.configs.settings import Settings
from vlm.core.errors import InputError
from vlm.core.text import format_size


@command(Settings)
def bench(
    engine: dict[str, Any],
    workloads: Annotated[
        list[str] | None,
        typer.Option(
            "--workload", "-w", metavar="NAME", help="single, rewrite, ask, caption, agent (the default five), batch."
        ),
    ] = None,
    beside: Annotated[
        Literal["transformers"] | None, typer.Option(help="Run the same requests on plain transformers.")
    ] = None,
    runs: Annotated[int, typer.Option(min=1, metavar="N", help="Report the median of this many runs.")] = 1,
    random_weights: Annotated[
        bool, typer.Option("--random-weights", help="Run the model's shapes without its weights.")
    ] = False,
    layers: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="With random weights: keep this many layers.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Time the standard workloads."""
    from vlm.configs.loader import load_settings
    from vlm.runners.bench.measure import measure, with_random_weights

    if layers and not random_weights:
        raise InputError("--layers needs --random-weights.")
    settings = load_settings(engine)
    names = [name.strip() for given in workloads or () for name in given.split(",")]
    with with_random_weights(settings, layers) if random_weights else nullcontext(settings) as settings:
        report = measure(settings, names, runs, beside_transformers=beside is not None)
    if as_json:
        write_json(report, indent=2)
        return
    headers = ["Workload", "Requests", "Prompt tokens", "Cached", "New tokens", "Seconds", "Tokens/s"]
    rows = []
    for row in report["workloads"]:
        counts = [f"{row[key]:,}" for key in ("requests", "prompt_tokens", "cached_tokens", "new_tokens")]
        rows.append([row["name"], *counts, f"{row['seconds']:.2f}", f"{row['new_tokens'] / row['seconds']:.1f}"])
        if peer := row.get("transformers"):
            rows[-1] += [
                f"{peer['seconds']:.2f}",
                f"{peer['speedup']:.2f}x",
                f"{peer['same_answers']}/{peer['answers']}",
            ]
    write_table(headers + (["transformers", "Speed-up", "Same answers"] if beside else []), rows)
    write(f"\n{report['engine']}. Peak memory {format_size(report['peak_memory_bytes'])}.\n")
