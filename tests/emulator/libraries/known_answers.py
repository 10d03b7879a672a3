"""A kernel's known-answer check must pass even while the emulator only counts, as those of the libraries do."""

import dataclasses
import functools


def compute_them_always(gpu) -> None:
    issue = gpu.issue

    def computed(execute, allowed) -> None:
        with gpu.lock:
            count_only, gpu.count_only = gpu.count_only, False
            try:
                execute(allowed)
            finally:
                gpu.count_only = count_only

    def issue_computed(stream_ptr, command) -> None:
        if command.name.endswith("_known_answer"):
            command = dataclasses.replace(command, execute=functools.partial(computed, command.execute))
        issue(stream_ptr, command)

    gpu.issue = issue_computed
