"""Runs a step from `stablehlo.py` on its stored batch under JAX, and prints a JSON line.

It needs no TensorFlow. Like the baseline, it waits for each step's result.
"""

import argparse
import json
import pathlib
import re
import statistics
import time

import numpy as np

DTYPES = {"f32": np.float32, "f16": np.float16, "i32": np.int32, "i1": np.bool_}


def create_arguments(module, arrays):
    """Returns the arguments in `arrays` by index, and samples the others from a fixed seed."""
    signature = re.search(r"@main\((.*?)\) ->", module)[1]
    rng, arguments = np.random.default_rng(0), []
    for index, tensor_type in enumerate(re.findall(r"tensor<(\w+)>", signature)):
        *shape, dtype = tensor_type.split("x")
        if str(index) in arrays:
            value = arrays[str(index)]
        else:
            value = 0.02 * rng.standard_normal(list(map(int, shape)), np.float32)
        arguments.append(np.asarray(value, DTYPES[dtype]))
    return arguments


def main():
    import jax
    import jax.extend

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("module", type=pathlib.Path)
    parser.add_argument("--steps", type=int, default=50)
    args = parser.parse_args()
    module, arrays = args.module.read_text(), np.load(args.module.with_suffix(".npz"))
    backend, options = (
        jax.extend.backend.get_backend(),
        jax.extend.backend.get_compile_options(1, 1),
    )
    start_time = time.perf_counter()
    executable = backend.compile_and_load(module, backend.devices()[:1], options)
    result = {"module": args.module.name, "device": backend.devices()[0].device_kind}
    result["compile_seconds"] = round(time.perf_counter() - start_time, 1)
    arguments, durations = list(map(jax.device_put, create_arguments(module, arrays))), []
    for _ in range(args.steps + 1):
        start_time = time.perf_counter()
        *state, loss = jax.block_until_ready(executable.execute(arguments))
        result.setdefault("loss", float(loss))
        durations.append(time.perf_counter() - start_time)
        arguments[: len(state)] = state
    result["per_second"] = round(int(arrays["questions"]) / statistics.median(durations[1:]), 1)
    if "loss" in arrays:
        result["cpu_loss"] = float(arrays["loss"])
    print(json.dumps(result))


if __name__ == "__main__":
    main()
