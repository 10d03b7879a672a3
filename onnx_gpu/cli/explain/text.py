"""An explanation in the terminal: totals first, and then tables with like things counted together."""

from onnx_gpu.cli.explain import summary
from onnx_gpu.tools import terminal

_MAX_ROWS = 40


def print_explanation(report: summary.Entry, everything: bool) -> None:
    for line in summary.origin(report):
        terminal.say(line)
    terminal.say("")
    for heading, (figure, remark) in summary.totals(report).items():
        terminal.say(f"{heading:<10}{figure:>10}  {remark}")
    tables = summary.overview_tables(report, everything) + summary.launch_tables(report, everything)
    for table in [*tables, summary.node_table(report)] if everything else tables:
        shown = table.rows if everything else table.rows[:_MAX_ROWS]
        terminal.say("")
        terminal.say(f"{table.title}:")
        terminal.print_table(table.headings, shown)
        if len(shown) < len(table.rows):
            terminal.say(f"... and {terminal.counted(len(table.rows) - len(shown), 'more row')}; --all lists them.")
