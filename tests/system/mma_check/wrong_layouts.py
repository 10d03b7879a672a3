"""Mistakes to plant in the emulator's `warp.c`, which show that the check can fail."""

from typing import NamedTuple


class WrongLayout(NamedTuple):
    name: str
    forms: str  # a pattern for the instructions that it spoils, each of which must then fail some case
    edits: dict[str, str]


_OF_16_BITS = r"mma.*f16\.f32"
_A = "a[group + (i & 2) * 4][member * 2 + (i & 1) + (i & 4) * 2]"
_LOADED_HALVES_SWAPPED = {
    "row, column, load->transposed) |": "row, column + 1, load->transposed) |",
    "row, column + 1, load->transposed) << 16": "row, column, load->transposed) << 16",
}

WRONG_LAYOUTS = [
    WrongLayout(
        "mma A: registers 1 and 2 swapped",
        _OF_16_BITS,
        {_A: "a[group + (i & 4) * 2][member * 2 + (i & 1) + (i & 2) * 4]"},
    ),
    WrongLayout(
        "mma B: four neighbouring k in a lane",
        _OF_16_BITS,
        {"b[member * 2 + (i & 1) + (i & 2) * 4]": "b[member * 4 + i]"},
    ),
    WrongLayout(
        "mma sums: registers 1 and 2 swapped",
        "mma.*f32",
        {"(i & 2) * 4][lane % 4 * 2 + (i & 1)]": "(i & 1) * 8][lane % 4 * 2 + i / 2]"},
    ),
    WrongLayout("mma: bfloat16 read as float16", "mma.*bf16", {"emu_from_bf16(bits)": "emu_from_f16(bits)"}),
    WrongLayout(
        "TF32 A: registers 1 and 2 swapped",
        "mma.*tf32",
        {"a[group + (i & 1) * 8][member + (i & 2) * 2]": "a[group + (i & 2) * 4][member + (i & 1) * 4]"},
    ),
    WrongLayout("TF32 B: two neighbouring k in a lane", "mma.*tf32", {"b[member + i * 4]": "b[member * 2 + i]"}),
    WrongLayout(
        "codes A: registers 1 and 2 swapped",
        "mma.*k32",
        {"(i & 4) * 2][first + (i & 3) + (i & 8) * 2]": "(i & 8)][first + (i & 3) + (i & 4) * 4]"},
    ),
    WrongLayout(
        "codes B: eight neighbouring k in a lane",
        "mma.*s32",
        {"[first + (i & 3) + (i & 4) * 4] = mma->b": "[2 * first + i] = mma->b"},
    ),
    WrongLayout("codes' sums: columns 4 apart", "mma.*s32", {"b[lane % 4 * 2 + i % 2]": "b[lane % 4 + i % 2 * 4]"}),
    WrongLayout("codes: unsigned read as signed", "mma.*u8", {"mma->a_is_signed ?": "1 ?"}),
    WrongLayout("ldmatrix: halves swapped", "ldmatrix", _LOADED_HALVES_SWAPPED),
    WrongLayout("ldmatrix.trans: not transposed", "ldmatrix.*trans", {"row, count, transposed};": "row, count, 0};"}),
    WrongLayout(
        "ldmatrix: matrices 1 and 2 swapped",
        "ldmatrix.*x4",
        {"load->fragments[matrix] =": "load->fragments[load->count == 4 ? matrix % 2 * 2 + matrix / 2 : matrix] ="},
    ),
    # The mistakes of each pair cancel in a product of 16-bit operands that both come from `ldmatrix`.
    WrongLayout(
        "ldmatrix and mma: halves swapped in both",
        f"{_OF_16_BITS}|ldmatrix",
        _LOADED_HALVES_SWAPPED | {">> index % 2 * 16": ">> (1 - index % 2) * 16"},
    ),
    WrongLayout(
        "ldmatrix and mma: a group's lanes reversed in both",
        f"{_OF_16_BITS}|ldmatrix",
        {"column = lane % 4": "column = 6 - lane % 4", "member = lane % 4": "member = 3 - lane % 4"},
    ),
]


def plant(source, edits):
    for old, new in edits.items():
        assert source.count(old) == 1, f"warp.c no longer has exactly one {old!r}"
        source = source.replace(old, new)
    return source
