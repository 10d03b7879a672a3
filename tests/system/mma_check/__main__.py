"""`python -m tests.system.mma_check` holds the emulator's `mma` and `ldmatrix` to PTX that Triton's compiler wrote.

Our kernels and the emulator come from one reading of the PTX manual, so they could share a mistake. Triton's
kernels run on real cards, and it compiles them without one. It is installed in an environment of its own, in `build/`.
"""

import json
import multiprocessing
import os
import re
import subprocess
import sys
import venv
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.system.mma_check.cases import all_cases
from tests.system.mma_check.emulation import failures
from tests.system.mma_check.wrong_layouts import WRONG_LAYOUTS

REPOSITORY = Path(__file__).resolve().parents[3]
FOLDER = REPOSITORY / "build" / "mma-check"
REQUIREMENTS = "triton==3.2.0", "setuptools"  # its later versions leave Turing's tensor cores unused


def make_environment():
    python, stamp = FOLDER / "bin" / "python", FOLDER / "installed"
    if not python.exists():
        venv.create(FOLDER, with_pip=True)
    if not stamp.exists() or stamp.read_text() != repr(REQUIREMENTS):
        subprocess.run([python, "-m", "pip", "--quiet", "install", *REQUIREMENTS], check=True)
        stamp.write_text(repr(REQUIREMENTS))
    return python


def compile_with_triton(cases):
    """Each case's PTX, and its bytes of shared memory."""
    done = subprocess.run(
        [make_environment(), Path(__file__).with_name("triton_kernels.py")],
        input=json.dumps([case.request for case in cases]),
        env=os.environ | {"TRITON_HOME": str(FOLDER)},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    compiled = zip(cases, json.loads(done.stdout), strict=True)
    return [(ptx.replace(*case.renamed), shared_bytes) for case, (ptx, shared_bytes) in compiled]


def forms_in(text):
    """Of PTX, or of C++, in which a macro may add the start of an `mma`."""
    products = re.findall(r"\bm\d+n\d+k\d+\.[\w.]+", text)
    return {f"mma.sync.aligned.{each}" for each in products} | set(re.findall(r"\bldmatrix\.[\w.]+", text))


def main():
    cases = list(all_cases())
    kernels = compile_with_triton(cases)
    ours = sorted(forms_in("".join(path.read_text() for path in (REPOSITORY / "kernels_cuda").glob("*.cuh"))))
    users = {
        form: {case.name for case, (ptx, _) in zip(cases, kernels, strict=True) if form in forms_in(ptx)}
        for form in ours
    }
    problems = [f"no case uses {form}" for form in ours if not users[form]]
    for form in ours:
        print(f"{form:56} is in {len(users[form]):2} cases")

    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        right, *wrong = (
            pool.submit(failures, cases, kernels, edits) for edits in ({}, *(each.edits for each in WRONG_LAYOUTS))
        )
        print(f"\n{'the emulator as it is':56} fails {len(right.result()):2} of {len(cases)}", flush=True)
        problems += [f"{name} differs from numpy" for name in sorted(right.result())]
        for layout, outcome in zip(WRONG_LAYOUTS, wrong, strict=True):
            failed, spoilt = outcome.result(), [form for form in ours if re.match(layout.forms, form)]
            print(f"{layout.name:56} fails {len(failed):2} of {len(cases)}", flush=True)
            problems += [f"'{layout.name}' is not noticed in {form}" for form in spoilt if not failed & users[form]]
            problems += [] if spoilt else [f"'{layout.name}' concerns no form that we use"]
    print("", *problems or ["passed"], sep="\n")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
