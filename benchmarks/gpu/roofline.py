"""Each kernel's share of the roofline: the least time that its bytes and operations allow, over the time it took."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Roofline(NamedTuple):
    """A ceiling that was not measured is None."""

    bytes_per_s: float | None
    flops_per_s: float | None

    def bounds_ms(self, nbytes: int, flops: int) -> dict[str, float] | None:
        if not self.bytes_per_s or (flops and not self.flops_per_s):
            return None
        arithmetic = flops / self.flops_per_s if self.flops_per_s else 0.0
        return {"memory": 1000 * nbytes / self.bytes_per_s, "arithmetic": 1000 * arithmetic}


def place_on_roofline(launches: Sequence[Mapping[str, Any]], roofline: Roofline) -> dict[str, Any]:
    """The figures of each launch, of each kernel from the costliest down, and of the whole call."""
    by_kernel: dict[tuple[str, ...], list[Mapping[str, Any]]] = {}
    for each in launches:
        by_kernel.setdefault((each["name"], *each["op_types"]), []).append(each)
    kernels = [
        {"name": name, "op_types": op_types, "count": len(group), **_total(group, roofline)}
        for (name, *op_types), group in by_kernel.items()
    ]
    return {
        "launches": [{**each, **_total([each], roofline)} for each in launches],
        "kernels": sorted(kernels, key=lambda kernel: (kernel.get("device_ms", 0), kernel["bytes"]), reverse=True),
        "total": {"count": len(launches), **_total(launches, roofline)},
    }


def _total(launches: Sequence[Mapping[str, Any]], roofline: Roofline) -> dict[str, Any]:
    total: dict[str, Any] = {key: sum(each[key] for each in launches) for key in ("bytes", "flops")}
    if not launches or not all(each.get("device_ms") for each in launches):
        return total
    total["device_ms"] = sum(each["device_ms"] for each in launches)
    by_limit = {"memory": 0.0, "arithmetic": 0.0}
    for each in launches:
        bounds = roofline.bounds_ms(each["bytes"], each["flops"])
        if bounds is None:
            return total
        limit = max(bounds, key=bounds.__getitem__)
        by_limit[limit] += bounds[limit]
    bound_ms, limited_by = sum(by_limit.values()), max(by_limit, key=by_limit.__getitem__)
    return total | {"bound_ms": bound_ms, "share": bound_ms / total["device_ms"], "limited_by": limited_by}
