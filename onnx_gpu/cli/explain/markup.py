"""The page's style sheet, and the one way in which a model's text enters the page."""

import html

from onnx_gpu.tools.terminal import printable


def escaped(text: str) -> str:
    return html.escape(printable(text))


STYLE = """
:root { color-scheme: light dark; --paper: #fff; --card: #f3f5f7; --ink: #1b2026; --faint: #59636e; --rule: #d8dde3;
  --product: #2f74c0; --convolution: #8a5cc2; --attention: #d1495b; --row: #e29a1e; --map: #2a9d8f; --other: #7d8792; }
@media (prefers-color-scheme: dark) {
  :root { --paper: #14181d; --card: #1f252c; --ink: #e6eaee; --faint: #9ba6b2; --rule: #343c45; --product: #5b9be0;
    --convolution: #ab86dd; --attention: #ea7482; --row: #e9b24f; --map: #45bbac; --other: #929ca7; }
}
body { background: var(--paper); color: var(--ink); font: 15px/1.45 system-ui, sans-serif; max-width: 1120px;
  margin: 0 auto; padding: 24px 20px 60px; }
h1 { font-size: 26px; margin: 0 0 6px; overflow-wrap: anywhere; }
h2, summary { font-size: 18px; font-weight: 600; margin: 30px 0 8px; }
summary { cursor: pointer; }
p { color: var(--faint); margin: 2px 0; overflow-wrap: anywhere; }
small { color: var(--faint); display: block; font-size: 13px; }
.totals { display: grid; grid-template-columns: repeat(auto-fit, minmax(160px, 1fr)); gap: 10px; margin-top: 18px; }
.totals div, .part { background: var(--card); border-radius: 8px; padding: 10px 14px; }
.totals b { display: block; font-size: 24px; }
.flow { display: flex; flex-wrap: wrap; align-items: center; gap: 10px; }
.part { border-left: 5px solid var(--row); flex: 1 1 130px; }
.part.gpu { border-color: var(--map); }
.crossing { color: var(--faint); font-size: 13px; text-align: center; }
.legend { display: flex; flex-wrap: wrap; gap: 4px 18px; font-size: 13px; margin: 8px 0; }
.legend i { background: var(--colour); border-radius: 2px; display: inline-block; height: 11px; width: 11px;
  margin-right: 6px; }
.product { --colour: var(--product); } .convolution { --colour: var(--convolution); } .row { --colour: var(--row); }
.attention { --colour: var(--attention); } .map { --colour: var(--map); } .other { --colour: var(--other); }
.wide { overflow-x: auto; }
svg { display: block; min-width: 720px; }
svg text { fill: var(--faint); font-size: 12px; }
.end { text-anchor: end; } .middle { text-anchor: middle; }
.grid { stroke: var(--rule); } .cut { stroke: var(--ink); stroke-dasharray: 4 4; }
rect { fill: var(--colour); } rect.outlined { stroke: var(--paper); } rect:hover { stroke: var(--ink); }
table { border-collapse: collapse; font-size: 13.5px; width: 100%; }
th { color: var(--faint); font-weight: 500; text-align: left; }
th, td { border-bottom: 1px solid var(--rule); padding: 4px 14px 4px 0; vertical-align: top; }
td { white-space: nowrap; } td.long { white-space: normal; overflow-wrap: anywhere; min-width: 180px; }
"""
