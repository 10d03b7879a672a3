"""An explanation as one HTML page, with no script and nothing to fetch."""

import re
from collections import Counter
from collections.abc import Iterator

from onnx_gpu.cli.explain import summary
from onnx_gpu.cli.explain.markup import STYLE, escaped
from onnx_gpu.cli.explain.slab_picture import FAMILIES, draw_slab, family_of
from onnx_gpu.cli.explain.summary import Entry, Table
from onnx_gpu.tools.terminal import counted

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_LONG_CELL = 24  # characters, beyond which a cell may wrap
_MAX_OPEN_ROWS = 40


def render_page(report: Entry) -> str:
    name = escaped(report["model"])
    totals = "".join(
        f"<div><small>{heading}</small><b>{figure}</b><small>{_unbroken(escaped(remark))}</small></div>"
        for heading, (figure, remark) in summary.totals(report).items()
    )
    tables = summary.overview_tables(report, everything=False) + summary.launch_tables(report, everything=False)
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{name}: onnx-gpu explain</title><style>{STYLE}</style><h1>{name}</h1>",
            *(f"<p>{escaped(line)}</p>" for line in summary.origin(report)),
            f'<div class="totals">{totals}</div>',
            f'<h2>From inputs to outputs</h2><div class="flow">{"".join(_flow(report))}</div>',
            *(_slab(position, part) for position, part in enumerate(report["parts"]) if part.get("launches")),
            *(_table(table, is_open=len(table.rows) <= _MAX_OPEN_ROWS) for table in tables),
            _table(summary.node_table(report), is_open=False),
            "</html>\n",
        ]
    )


def _unbroken(text: str) -> str:
    """A number stays on the line of its unit."""
    return re.sub("(?<=[0-9]) ", "&nbsp;", text)


def _flow(report: Entry) -> Iterator[str]:
    """A box for each part, and between them what crosses the bus."""
    node_counts = Counter(node["part"] for node in report["nodes"])
    for position, part in enumerate(report["parts"]):
        is_on_gpu = "launches" in part
        facts = [counted(node_counts[position], "node")]
        if is_on_gpu:
            facts += [counted(len(part["launches"]), "launch", "launches"), counted(part["segments"], "segment")]
        yield _crossing(report, position, "device", "to the GPU")
        yield (
            f'<div class="part{" gpu" if is_on_gpu else ""}">'
            f"<b>Part {position}: {escaped(summary.short_provider(part['provider']))}</b>"
            f"<small>{', '.join(facts)}</small></div>"
        )
        yield _crossing(report, position, "host", "to the host")


def _crossing(report: Entry, part: int, to: str, direction: str) -> str:
    moved = [each for each in report["transfers"] if (each["part"], each["to"]) == (part, to)]
    return f'<div class="crossing">{summary.total_size(moved)} &rarr;<br>{direction}</div>' if moved else ""


def _slab(position: int, part: Entry) -> str:
    heading = f"<h2>The slab of part {position} over time</h2>"
    if not part["memory"]["slab_bytes"]:
        return f"{heading}<p>It is empty: the launches touch only inputs, outputs and weights.</p>"
    present = set(map(family_of, part["launches"]))
    legend = "".join(f'<span><i class="{key}"></i>{name}</span>' for key, name in FAMILIES.items() if key in present)
    cuts = " A dashed line starts a segment." if part["segments"] > 1 else ""
    return (
        f"{heading}<p>Each box is an activation, at its offset and for as long as it lives, in the colour of the "
        f'launch that fills it. Point at one to see its node.{cuts}</p><div class="legend">{legend}</div>'
        f'<div class="wide">{draw_slab(part["launches"], part["memory"]["slab_bytes"])}</div>'
    )


def _table(table: Table, is_open: bool) -> str:
    headings = "".join(f"<th>{heading}</th>" for heading in table.headings)
    rows = "".join(f"<tr>{''.join(map(_cell, row))}</tr>" for row in table.rows)
    title = table.title if is_open else f"{table.title} ({counted(len(table.rows), 'row')})"
    return (
        f"<details{' open' if is_open else ''}><summary>{title}</summary>"
        f'<div class="wide"><table><tr>{headings}</tr>{rows}</table></div></details>'
    )


def _cell(text: str) -> str:
    return f'<td class="long">{escaped(text)}</td>' if len(text) > _LONG_CELL else f"<td>{escaped(text)}</td>"
