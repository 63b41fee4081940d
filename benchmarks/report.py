"""Times vlm over HTTP beside its peers, and rewrites the table and the chart in docs/performance.md."""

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
NO_SPECULATION = "vlm, no speculation"


def bench(peers: list[str], *flags: str) -> dict:
    no_speculation = shlex.join([*VLM, "serve", "--disable-speculation", *flags[2:]]) + " --port {port}"
    command = [*VLM, "bench", "--serve", "--runs", "3", "--image-runs", "1", "--json", *flags]
    return json.loads(
        subprocess.check_output([*command, *(f"--beside={p}" for p in (f"{NO_SPECULATION}={no_speculation}", *peers))])
    )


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
    left, scale, height = 110, 380 / max(1, *(lead for _, _, lead in leads)), 30 * len(leads) + 44
    shapes = ['<text x="8" y="20" font-weight="bold">How many times as fast as the best peer</text>']
    for index, (name, peer, lead) in enumerate(leads):
        y = 34 + 30 * index
        shapes += [
            f'<text x="{left - 8}" y="{y + 16}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{left}" y="{y}" width="{lead * scale:.0f}" height="22" fill="#3b74b8"/>',
            f'<text x="{left + max(lead, 1) * scale + 6:.0f}" y="{y + 16}">{lead:.2f}x {escape(peer)}</text>',
        ]
    shapes.append(f'<path d="M{left + scale:.0f} 30V{height - 12}" stroke="black" stroke-dasharray="3"/>')
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" width="680" height="{height}" style="font: 14px sans-serif">'
    return "\n".join([opening, '<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beside", action="append", default=[], help="A peer, as for vlm bench.")
    parser.add_argument("--beside-int8", action="append", default=[], help="A peer with 8-bit weights.")
    given = parser.parse_args()
    report = bench(
        [*given.beside, "transformers:single,rewrite,caption,agent"], "-w", "single,rewrite,ask,caption,agent"
    )
    (quantised,) = bench(given.beside_int8, "-w", "single", "--quantization", "int8")["workloads"]
    rows, ceilings = report["workloads"], report["ceilings"]
    rows.insert(1, quantised | {"name": "single, int8"})
    peaks = {name: facts["peak_memory_bytes"] for name, facts in ({"vlm": report} | report["peers"]).items()}
    lines = [
        *table(rows),
        "",
        f"{report['engine']}. torch {version('torch')}, transformers {version('transformers')}.",
        f"Ceilings of the {report['hardware']}: {ceilings['operations_per_second'] / 1e9:.0f} GFLOP/s and "
        f"{ceilings['bytes_per_second'] / 1e9:.0f} GB/s.",
        f"Peak memory: {'; '.join(f'{name} {peak / 1e9:.2f} GB' for name, peak in peaks.items() if peak)}.",
    ]
    page = DOCS / "performance.md"
    print(figures := "\n".join(lines))
    marked = r"(?s)(<!-- make bench -->\n).*(<!-- end -->)"
    page.write_text(re.sub(marked, lambda found: f"{found[1]}{figures}\n{found[2]}", page.read_text()))
    (DOCS / "performance.svg").write_text(chart(rows))


if __name__ == "__main__":
    main()
