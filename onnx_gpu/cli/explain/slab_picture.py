"""Draws the slab as SVG: launches run from left to right, and each activation is a box at its offset."""

from collections.abc import Sequence
from dataclasses import dataclass

from onnx_gpu.cli.explain.markup import escaped
from onnx_gpu.cli.explain.summary import Entry, operators_of
from onnx_gpu.tools.terminal import byte_size

# By the kind of launch that fills an activation: its class in the style sheet, and its name in the legend.
FAMILIES = {
    "product": "matrix product",
    "convolution": "convolution",
    "attention": "attention",
    "row": "row kernel",
    "map": "map kernel",
    "other": "other kernel",
}
_WORDS = {
    "gemm": "product",
    "gemv": "product",
    "convolution": "convolution",
    "attention": "attention",
    "row_kernel": "row",
    "map_kernel": "map",
}
_LEFT, _TOP, _WIDTH, _HEIGHT, _STRIP = 76, 10, 1010, 300, 14
_MAX_TICKS = 12


@dataclass
class Slot:
    offset: int
    nbytes: int
    first: int
    last: int


def slots_of(launches: Sequence[Entry]) -> list[Slot]:
    """Each segment names its activations afresh."""
    slots: dict[tuple[int, str], Slot] = {}
    for time, launch in enumerate(launches):
        for region in (*launch["reads"], *launch["writes"]):
            if region["kind"] == "activation":
                key = time - launch["step"], region["name"]
                slot = slots.setdefault(key, Slot(region["offset"], 0, time, time))
                slot.nbytes, slot.last = max(slot.nbytes, region["bytes"]), time
    return list(slots.values())


def family_of(launch: Entry) -> str:
    return next((family for word, family in _WORDS.items() if word in launch["name"]), "other")


def draw_slab(launches: Sequence[Entry], slab_bytes: int) -> str:
    step, scale, bottom = _WIDTH / len(launches), _HEIGHT / max(slab_bytes, 1), _TOP + _HEIGHT
    shapes = []
    for share in (0, 0.25, 0.5, 0.75, 1) if slab_bytes else (0,):
        y = bottom - share * _HEIGHT
        shapes.append(f'<path class="grid" d="M{_LEFT} {y}h{_WIDTH}"/>')
        shapes.append(f'<text x="{_LEFT - 8}" y="{y + 4}" class="end">{byte_size(int(share * slab_bytes))}</text>')
    for slot in slots_of(launches):
        height = max(slot.nbytes * scale, 1)
        place = _LEFT + slot.first * step, bottom - slot.offset * scale - height
        hint = f"{byte_size(slot.nbytes)}, live from launch {slot.first} to {slot.last}"
        shapes.append(_box(*place, (slot.last - slot.first + 1) * step, height, launches[slot.first], hint))
    labelled = _tick_step(len(launches))
    for time, launch in enumerate(launches):
        x = _LEFT + time * step
        shapes.append(_box(x, bottom + 8, step, _STRIP, launch, f"launch {time}"))
        if time and launch.get("step") == 0:
            shapes.append(f'<path class="cut" d="M{x:.2f} {_TOP}v{_HEIGHT + 8 + _STRIP}"/>')
        if time % labelled == 0:
            shapes.append(f'<text x="{x + step / 2:.2f}" y="{bottom + _STRIP + 24}" class="middle">{time}</text>')
    shapes.append(f'<text x="{_LEFT - 8}" y="{bottom + _STRIP + 6}" class="end">launch</text>')
    label = f"The slab of {byte_size(slab_bytes)} over {len(launches)} launches"
    size = f"{_LEFT + _WIDTH + 14} {bottom + _STRIP + 32}"
    return f'<svg viewBox="0 0 {size}" role="img" aria-label="{label}">{"".join(shapes)}</svg>'


def _box(x: float, y: float, width: float, height: float, launch: Entry, hint: str) -> str:
    lines = hint, f"{launch['name']}: {operators_of(launch.get('op_types', ()))}", *launch["nodes"][-1:]
    outline = " outlined" if min(width, height) > 4 else ""  # which would hide a thin box
    return (
        f'<rect class="{family_of(launch)}{outline}" x="{x:.2f}" y="{y:.2f}" width="{width:.2f}" height="{height:.2f}">'
        f"<title>{'&#10;'.join(map(escaped, lines))}</title></rect>"
    )


def _tick_step(count: int) -> int:
    steps: list[int] = [digit * 10**power for power in range(len(str(count))) for digit in (1, 2, 5)]
    return next(step for step in steps if count <= step * _MAX_TICKS)
