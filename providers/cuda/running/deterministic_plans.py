"""A `PlanCache` whose answer for a shape does not depend on the shapes that came before."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence

from onnx_gpu._util import BoundedCache
from onnx_gpu.errors import EPFail, OnnxGpuError, OutOfMemory
from onnx_gpu.providers.cuda.planning.fixed_sizes import FixedSizes
from onnx_gpu.providers.cuda.planning.misses import for_representative
from onnx_gpu.providers.cuda.planning.plan import Plan
from onnx_gpu.providers.cuda.planning.segments import Segment
from onnx_gpu.providers.cuda.planning.signature import Signature
from onnx_gpu.providers.cuda.running.loaded_plan import LoadedPlan
from onnx_gpu.providers.cuda.running.plan_cache import MAX_PLANS, PlanCache
from onnx_gpu.providers.cuda.running.prepared_call import Executable
from onnx_gpu.providers.cuda.running.resources import Resources
from onnx_gpu.providers.cuda.running.statistics import Statistics
from onnx_gpu.providers.cuda.running.weights import WeightStore
from onnx_gpu.providers.cuda.sizes.compiled import compile_conditions


@dataclasses.dataclass
class _Entry:
    plan: Plan
    guards_hold: Callable[[Sequence[int]], bool]
    loaded: LoadedPlan | None = None  # nothing is compiled for a plan that serves no shape


class DeterministicPlanCache(PlanCache):
    def __init__(self, segment: Segment, resources: Resources, weights: WeightStore, statistics: Statistics) -> None:
        super().__init__(segment, resources, weights, statistics)
        assert isinstance(resources.history, FixedSizes)
        self._representatives = resources.history.representatives
        self._entries: BoundedCache[Hashable, _Entry | None] = BoundedCache(MAX_PLANS)

    def _make(self, signature: Signature, is_exact: bool = False) -> Executable:
        # What a library refused at other sizes, it is asked again.
        self._choices = dataclasses.replace(self._choices, barred=frozenset())
        return super()._make(signature, is_exact)

    def _loaded_plan(self, signature: Signature) -> LoadedPlan:
        entries = (self._entry(each, may_fail=each is not signature) for each in self._representatives(signature))
        entry = next(each for each in entries if each and each.guards_hold(signature.sizes))
        entry.loaded = entry.loaded or self._load(entry.plan, signature)
        return entry.loaded

    def _cause_of_lowering(self, signature: Signature) -> str:
        return for_representative(signature)

    def _entry(self, example: Signature, may_fail: bool) -> _Entry | None:
        """None for made-up sizes that do not fit the model."""
        key = example.structure, tuple(example.sizes), self._choices.barred
        if (entry := self._entries.recent(key)) or (may_fail and key in self._entries):
            return entry
        try:
            plan = self._plan(example)
        except OnnxGpuError as error:
            if not may_fail or isinstance(error, EPFail | OutOfMemory):
                raise
            return self._entries.put(key, None)
        return self._entries.put(key, _Entry(plan, compile_conditions(plan.guards)))
