"""No network selects one of oneDNN's reference kernels, which are slower than JIT kernels."""

import collections
import os
import pathlib
import re
import subprocess
import sys

import pytest
import tensorflow as tf

from mql_tf.runtime import hardware
from tests import onednn_workloads

ISA_VARIABLES = ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA")
# `conftest` sets these variables, and the thread count can change which kernel oneDNN selects.
TEST_ONLY_VARIABLES = ("TF_NUM_INTRAOP_THREADS", "XLA_FLAGS")
PRIMITIVE_LINE = re.compile(
    r"onednn_verbose,.*?\bexec,cpu,(?P<primitive>\w+),(?P<implementation>[^,]*),"
)
REFERENCE_IMPLEMENTATION = re.compile(r"(?<![a-z])ref(?![a-z])")


def parse_primitives(log):
    """Returns the distinct (primitive, implementation) pairs, by (workload name, batch size)."""
    primitives, workload = collections.defaultdict(set), None
    for line in log.splitlines():
        if line.startswith(f"{onednn_workloads.MARKER},"):
            _, name, batch_size = line.split(",")
            workload = name, int(batch_size)
        elif match := PRIMITIVE_LINE.match(line):
            primitives[workload].add(match.groups())
    return primitives


@pytest.fixture(scope="module")
def run_workloads(tmp_path_factory):
    """Returns a function from an ISA limit, or None, to the subprocess's log."""
    logs = {}

    def get_log(isa_limit):
        if isa_limit not in logs:
            excluded_names = ISA_VARIABLES + TEST_ONLY_VARIABLES
            environment = {k: v for k, v in os.environ.items() if k not in excluded_names}
            environment |= {"ONEDNN_VERBOSE": "1", "CUDA_VISIBLE_DEVICES": ""}
            if isa_limit:
                environment["ONEDNN_MAX_CPU_ISA"] = isa_limit
            logs[isa_limit] = subprocess.run(
                [
                    sys.executable,
                    "-m",
                    onednn_workloads.__name__,
                    tmp_path_factory.mktemp("onednn"),
                ],
                cwd=pathlib.Path(__file__).parents[3],
                env=environment,
                capture_output=True,
                text=True,
                timeout=900,
            )
        assert logs[isa_limit].returncode == 0, logs[isa_limit].stderr
        return logs[isa_limit].stdout

    return get_log


def parse_isa(log):
    return re.search(r"^onednn_verbose,.*info,cpu,isa:(.*)$", log, re.MULTILINE)[1]


@pytest.fixture(scope="module", params=["native", "avx2"])
def primitives(request, run_workloads):
    log = run_workloads(None)
    if request.param == "avx2":
        # Where AVX2 is the native ISA, a second run would select the same kernels.
        if parse_isa(log) != "Intel AVX2":
            log = run_workloads("AVX2")
        assert parse_isa(log) == "Intel AVX2"
    return parse_primitives(log)


@pytest.mark.slow
@pytest.mark.parametrize("name", onednn_workloads.get_workload_factories(directory=None))
def test_no_reference_kernel(primitives, name):
    for batch_size in onednn_workloads.BATCH_SIZES:
        executed_kernels = primitives[name, batch_size]
        assert executed_kernels, f"oneDNN logged no primitive at batch_size={batch_size}."
        reference = [pair for pair in executed_kernels if REFERENCE_IMPLEMENTATION.search(pair[1])]
        assert not reference, f"oneDNN selected a reference kernel at batch_size={batch_size}."


@pytest.mark.parametrize("variable", ISA_VARIABLES)
@pytest.mark.parametrize(
    ("isa_limit", "expected_dtype"),
    [("AVX2", "float32"), ("avx2", "float32"), ("AVX512_CORE_BF16", "bfloat16"), ("", "bfloat16")],
)
def test_isa_limit_disables_bfloat16(monkeypatch, variable, isa_limit, expected_dtype):
    # A fake CPU with bfloat16 instructions, so that only `isa_limit` can disable bfloat16.
    with monkeypatch.context() as patch:
        patch.setattr(tf.config, "get_visible_devices", lambda _: [])
        patch.setattr(pathlib.Path, "exists", lambda _: True)
        patch.setattr(pathlib.Path, "read_text", lambda _: "flags : avx2 avx512f avx512_bf16")
        for name in ISA_VARIABLES:
            patch.setenv(name, isa_limit if name == variable else "")
        has_bfloat16, dtype = hardware.has_bfloat16(), hardware.resolve_compute_dtype("auto")
    assert (has_bfloat16, dtype) == (expected_dtype == "bfloat16", expected_dtype)
