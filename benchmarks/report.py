"""Runs the benchmarks one after another, and writes every figure of docs/performance.md, and its chart."""

import argparse
import json
import re
import shlex
import subprocess
import sys
from html import escape
from importlib.metadata import version
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"
VLM = [sys.executable, "-m", "vlm"]
NO_SPECULATION = "vlm without speculation"
WORKLOADS = "single,rewrite,ask,caption,agent"
# Each prints Markdown, which goes under its name on the page.
SCRIPTS = ("accuracy", "wide_model", "step_loop", "copying", "drafting", "token_head")
SCRIPTS += ("cold_start", "attached", "host_step", "feeding", "search")
MODES = {"exact": [], "bfloat16": ["--compute-dtype", "bfloat16"], "w8a8": ["--quantization", "w8a8"]}


def bench(mode: str, peers: list[str], image_runs: int) -> dict:
    no_speculation = shlex.join([*VLM, "serve", "--disable-speculation", *MODES[mode]]) + " --port {port}"
    runs = ["--runs", "3", "--image-runs", str(image_runs)]
    beside = (f"--beside={peer}" for peer in (f"{NO_SPECULATION}:single={no_speculation}", *peers))
    command = [*VLM, "bench", "--serve", "--json", "-w", WORKLOADS, *runs, *MODES[mode], *beside]
    return json.loads(subprocess.check_output(command))


def best_peer(row: dict) -> tuple[str, dict] | None:
    others = [(name, peer) for name, peer in row["peers"].items() if name != NO_SPECULATION]
    return min(others, key=lambda pair: pair[1]["seconds"], default=None)


def table(rows: list[dict]) -> list[str]:
    names = list(dict.fromkeys(name for row in rows for name in row["peers"]))
    lines = [["Workload", "vlm", *names, "Lead on the best peer", "Of the ceiling"], ["---"] * (len(names) + 4)]
    for row in rows:
        cells = [row["name"], f"{row['seconds']:.2f}"]
        for peer in map(row["peers"].get, names):
            cells.append(f"{peer['seconds']:.2f} ({peer['same_answers']}/{peer['answers']})" if peer else "")
        best = best_peer(row)
        kind = max(("arithmetic", "bandwidth"), key=lambda kind: row.get(f"share_of_{kind}", 0))
        share = row.get(f"share_of_{kind}")
        lines.append([*cells, f"**{best[1]['speedup']:.2f}x**" if best else "", f"{share:.0%} {kind}" if share else ""])
    return [f"| {' | '.join(cells)} |" for cells in lines]


def chart(rows: list[dict]) -> str:
    """A bar for each workload's lead, and a line where the best peer stands."""
    leads = [(row["name"], best[0], best[1]["speedup"]) for row in rows if (best := best_peer(row))]
    left, scale, height = 140, 380 / max(1, *(lead for _, _, lead in leads)), 30 * len(leads) + 44
    shapes = ['<text x="8" y="20" font-weight="bold">How many times as fast as the best peer</text>']
    for index, (name, peer, lead) in enumerate(leads):
        y = 34 + 30 * index
        shapes += [
            f'<text x="{left - 8}" y="{y + 16}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{left}" y="{y}" width="{lead * scale:.0f}" height="22" fill="#3b74b8"/>',
            f'<text x="{left + max(lead, 1) * scale + 6:.0f}" y="{y + 16}">{lead:.2f}x {escape(peer)}</text>',
        ]
    shapes.append(f'<path d="M{left + scale:.0f} 30V{height - 12}" stroke="black" stroke-dasharray="3"/>')
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" width="720" height="{height}" style="font: 14px sans-serif">'
    return "\n".join([opening, '<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>\n"])


def section(mode: str, report: dict) -> list[str]:
    ceilings = report["ceilings"]
    peaks = {name: facts["peak_memory_bytes"] for name, facts in ({"vlm": report} | report["peers"]).items()}
    peaks.pop(NO_SPECULATION)
    return [
        f"**{mode}**: {report['engine'].partition(': ')[2]}. Ceilings: {ceilings['operations_per_second'] / 1e9:.0f} "
        f"billion operations and {ceilings['bytes_per_second'] / 1e9:.0f} GB a second.",
        f"Peak memory: {'; '.join(f'{name} {peak / 1e9:.2f} GB' for name, peak in peaks.items() if peak)}.",
        "",
        *table(report["workloads"]),
        "",
    ]


def write(name: str, figures: str) -> None:
    page, marked = DOCS / "performance.md", rf"(?s)(<!-- make bench: {name} -->\n).*?(<!-- end -->)"
    text, count = re.subn(marked, lambda found: f"{found[1]}{figures.strip()}\n{found[2]}", page.read_text())
    if count != 1:
        sys.exit(f"{page} has no place for {name}.")
    page.write_text(text)
    print(figures, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beside", action="append", default=[], help="A peer, as for vlm bench.")
    parser.add_argument("--beside-bfloat16", action="append", default=[], help="A peer in bfloat16, on a CPU with it.")
    parser.add_argument("--beside-int8", action="append", default=[], help="A peer with 8-bit weights.")
    parser.add_argument("--image-runs", type=int, default=3)
    given = parser.parse_args()
    peers = {"exact": given.beside, "bfloat16": given.beside_bfloat16, "w8a8": given.beside_int8}
    reports = {mode: bench(mode, own, given.image_runs) for mode, own in peers.items() if own or mode != "bfloat16"}
    machine = (
        f"{reports['exact']['hardware']}, with {reports['exact']['engine'].split(', ')[1]} and torch {version('torch')}"
    )
    write("machine", f"`make bench` measured these on: {machine}.")
    write("peers", "\n".join(line for mode, report in reports.items() for line in section(mode, report)))
    rows = [row | {"name": f"{row['name']}, {mode}"} for mode, own in reports.items() for row in own["workloads"]]
    (DOCS / "performance.svg").write_text(chart(rows))
    for name in SCRIPTS:
        write(name, subprocess.check_output([sys.executable, Path(__file__).with_name(f"{name}.py")], text=True))


if __name__ == "__main__":
    main()
