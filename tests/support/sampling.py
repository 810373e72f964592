"""Which tests a plain `pytest` runs. `--full` runs all, and `--rest` runs those that a plain run omits.

The constants here are all that decides how long a plain run takes.
"""

import hashlib
import math
from collections import defaultdict
from fnmatch import fnmatch

SEED = 0
SHARE = 0.08  # of a parametrized test's cases
MIN_CASES = 8
MAX_COVERED_VALUES = 32  # a parameter with at most this many values has each of them in the sample
EXAMPLES = {"plain": 30, "full": 250, "long": 10_000}  # for each hypothesis test

# These get the marker `full`. Each is a pattern for a test's name, which includes its parameters.
SLOW = (
    "test_a_thread_that_outlives_the_main_one*",
    "test_an_old_release_is_native*",
    "test_benchmarks_print_their_rows",
    "test_ctrl_c_while_compiling_loses_nothing",
    "test_each_recipe_runs_with_its_library",
    "test_fork_spawn_threads_and_pickle",
    "test_forks_and_exits",
    "test_inside_a_compiled_model*",
    "test_memory_and_threads_level_off*",
    "test_memory_is_bounded_and_given_back",
    "test_more_than_2_to_the_31_values",
    "test_more_than_two_billion_values*",
    "test_nvrtc_compiles_it_without_a_warning*",
    "test_random_branches_do_not_multiply_pipelines*",
    "test_ten_times_the_files_take_no_more_memory",
    "test_the_catalogue_under_the_sanitizers",
    "test_the_command_builds_for_a_gpu_that_is_not_here",
    "test_the_command_on_its_generated_picture_where*",
    "test_the_distributed_example",
    "test_the_notebooks_run_*",
    "test_the_resize_is_neon_on_aarch64",
    "test_the_stated_bounds_hold_where_torch_has_no_avx2",
    "test_what_is_compiled_for_a_level_serves_this_processor",
    "test_with_bounds_checks",
    "test_worker_batches_are_torchvisions?forkserver?",
    "test_worker_batches_are_torchvisions?spawn?",
    "test_workers_compile_each_kernel_once*",
)


def is_slow(item):
    return any(fnmatch(item.name, pattern) for pattern in SLOW)


def plain_run(items):
    """Returns the set of the pytest items that a plain run keeps."""
    kept, cases_by_test = set(), defaultdict(list)
    for item in items:
        if item.get_closest_marker("full"):
            continue
        if hasattr(item, "callspec") and not _is_skipped(item):
            cases_by_test[item.parent.nodeid, item.originalname].append(item)
        else:
            kept.add(item)
    return kept.union(*map(_sample, cases_by_test.values()))


def _is_skipped(item):
    """A skipped case costs nothing, and must not count as covering its parameters' values."""
    return any(mark.args and mark.args[0] is True for mark in item.iter_markers("skipif"))


def _sample(cases):
    """Returns a seeded sample of one test's cases. They are ranked by hash, so a new case displaces few."""
    cases = sorted(cases, key=lambda case: hashlib.sha256(f"{SEED} {case.nodeid}".encode()).digest())
    sample = cases[: max(MIN_CASES, math.ceil(SHARE * len(cases)))]
    for name in cases[0].callspec.params:
        first_case_by_value = {id(case.callspec.params[name]): case for case in reversed(cases)}
        if len(first_case_by_value) <= MAX_COVERED_VALUES:
            sample += first_case_by_value.values()
    return sample
