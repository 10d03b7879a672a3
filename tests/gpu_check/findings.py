"""What probes share: the ways to say what they found."""

import importlib

from benchmarks.processes import NotRun


class Observation(str):
    """The finding of a probe whose question has no wrong answer."""


def check_each(cases, check_one, what_they_do):
    """Goes on past a failure, since the list of the cases that fail is the finding."""
    failures = []
    for name, case in cases.items():
        try:
            check_one(case)
        except Exception as error:
            failures.append(f"{name}: {type(error).__name__}: {' '.join(str(error).split())[:200]}")
    finding = f"{len(cases) - len(failures)} of {len(cases)} cases {what_they_do}"
    assert not failures, "\n".join([finding, *failures])
    return finding


def import_needed(module):
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise NotRun(f"{module} cannot be imported: {error}") from error
