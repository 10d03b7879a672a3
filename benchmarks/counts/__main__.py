"""`python -m benchmarks.counts`, on the models that `make test-models` builds. It exits with 1 after a miss."""

import sys

from benchmarks.counts import kernels, layers, models
from benchmarks.results import format_table, results_path, save_json, verdict
from tests.emulator import install


def main() -> int:
    gpu = install(count_only=True)
    counts = [count for model in models.MAX_LAUNCHES for count in models.replayed_run(model, gpu)]
    counts += [*models.decoding(gpu), *models.attention_memory()]
    counts += [count for model in models.DECODERS for count in models.longer_contexts(model)]
    lines = [[each.title, f"{each.found:g}", f"{each.most:g}", verdict(each.found <= each.most)] for each in counts]
    print(format_table([["count (emulated)", "found", "most", ""], *lines]), end="\n\n")

    costs = {name: layers.costs_of(budget) for name, budget in layers.BUDGETS.items()}
    lines = [
        [name, *(f"{figure:.4g}" for figure in each[:3]), verdict(not each.misses), "; ".join(each.misses)]
        for name, each in costs.items()
    ]
    print(format_table([["layer", "launches", "MB moved", "MB of weights", "", ""], *lines]), end="\n\n")

    reports = [(f"{run[0]} {run[1]}", report) for run in kernels.RUNS for report in kernels.hot_kernels(*run)]
    heading = ["model", "kernel", "bytes", "wide loads", "wide stores", "mma", "registers", "spills", ""]
    lines = [[run, each.name, f"{each.share:.0%}", *map(str, each[2:]), verdict(each.is_met)] for run, each in reports]
    print(format_table([heading, *lines]))

    kernel_records = [{"model": run, **report._asdict()} for run, report in reports]
    layer_records = [{"layer": name, **each._asdict()} for name, each in costs.items()]
    records = {"counts": [each._asdict() for each in counts], "layers": layer_records, "kernels": kernel_records}
    save_json(results_path("counts.json"), records)
    is_over = any(each.found > each.most for each in counts) or any(each.misses for each in costs.values())
    return int(is_over or not all(report.is_met for _, report in reports))


if __name__ == "__main__":
    sys.exit(main())
