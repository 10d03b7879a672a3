"""Loads and runs damaged models, in a process of its own since one may crash it. It prints a line of JSON for each.

    python -m tests.properties.damage_worker PROVIDER SEEDS KIND FIRST COUNT

A case follows from those words and its number alone, so a COUNT of 1 repeats it.
"""

import faulthandler
import json
import sys
import threading
import traceback
import warnings
from random import Random

import onnx_gpu
from tests.capped import cap_memory, cap_processor_time, install_gpu_if_needed
from tests.properties import damage_seeds
from tests.properties.damage import damaged
from tests.support import CUDA

_SEEDS = {"own": damage_seeds.own_seeds, "onnx": damage_seeds.onnx_seeds, "indexing": damage_seeds.indexing_seeds}
_HANG_SECONDS = 60  # of processor time
_LOOP_SECONDS = 1  # a Loop may rightly go on for ever
_GPU_BYTES = 64 << 20


def load_and_run(content, feed, provider):
    options = {"gpu_mem_limit": _GPU_BYTES} if provider == CUDA else {}
    with onnx_gpu.InferenceSession(content, providers=[(provider, options)]) as session:
        run_options = onnx_gpu.RunOptions()
        timer = threading.Timer(_LOOP_SECONDS, setattr, (run_options, "terminate", True))
        timer.start()
        try:
            session.run(None, feed, run_options if b"Loop" in content else None)
        finally:
            timer.cancel()


def outcome_of(content, feed, provider):
    try:
        load_and_run(content, feed, provider)
    except onnx_gpu.EPFail:  # our own kernel text does not compile, or a launch is invalid
        return {"outcome": "fault", "trace": traceback.format_exc(-4)}
    except onnx_gpu.OnnxGpuError as error:
        return {"outcome": type(error).__name__}
    except Exception:
        return {"outcome": "fault", "trace": traceback.format_exc(-4)}
    return {"outcome": "result"}


def case(seeds, kind, number):
    name = list(seeds)[number % len(seeds)]
    return name, *damaged(*seeds[name], kind, Random(f"{kind} {number}"))


def main(provider, seeds, kind, first, count):
    faulthandler.enable()
    warnings.simplefilter("ignore")
    install_gpu_if_needed(provider)
    sound = _SEEDS[seeds]()
    cap_memory()
    for number in range(int(first), int(first) + int(count)):
        name, content, feed, edits = case(sound, kind, number)
        print(f"case {number}: {name}, after {edits}", file=sys.stderr, flush=True)
        cap_processor_time(_HANG_SECONDS)
        print(json.dumps({"case": number, "seed": name, **outcome_of(content, feed, provider)}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
