"""Writes the compiled training step as StableHLO, for a GPU machine that has only JAX.

    python benchmarks/stablehlo.py htreemn8 --scratch DIR --out step.mlir

The module's arguments are the weights and Adam's moments, then a batch. It returns their new values
and the summed loss. step.npz has a batch from the input pipeline and, with --check, that batch's
loss from the uncompiled float32 step on this machine. `stablehlo_jax.py` runs both files.
"""

import argparse
import pathlib
import re

import numpy as np
import stablehlo_jax
import workloads  # Before TensorFlow, as it imports mql_tf.

# isort: split
import tensorflow as tf

from mql_tf.data.batch import flatten_batch, unflatten_batch

MAX_STORED_BYTES = 10**7  # Larger features are sampled from a seed, as the weights are.


def lower_step(context, spec, batch):
    """Returns the product's program, and the variables that it takes after the batch and step."""

    @tf.function(jit_compile=True, autograph=False)
    def run_step(*tensors):
        inputs = unflatten_batch(spec, tensors[:-1])
        return context.step_functions.train_step(context.state, lambda _: inputs, tensors[-1])[0]

    arguments = [*flatten_batch(*batch), tf.zeros([], tf.int64)]
    specs = [tf.TensorSpec(x.shape, x.dtype) for x in arguments]
    module = run_step.experimental_get_compiler_ir(*specs)(stage="stablehlo")
    variables = {
        id(variable.handle): variable
        for shard in context.state.shards
        for variable in (shard.weight, shard.first_moment, shard.second_moment)
    }
    captures = run_step.get_concrete_function(*specs).captured_inputs
    return module, arguments, [variables[id(handle)] for handle in captures]


def move_state_first(module, state_count):
    """Adds an entry point with the state first, and with int32 for JAX in place of int64."""
    signature = re.search(r"func\.func @main\((.*)\) -> \((.*)\) \{", module)
    argument_types, result_types = (re.findall(r"tensor<\w+>", text) for text in signature.groups())
    input_count = len(argument_types) - state_count
    assert result_types[1:] == argument_types[input_count:]
    order = [*range(input_count, len(argument_types)), *range(input_count)]
    narrow_types = [text.replace("i64", "i32") for text in argument_types]
    parameters = [f"%arg{i}: {narrow_types[index]}" for i, index in enumerate(order)]
    for i in range(state_count):  # As in TensorFlow, the update is in place.
        parameters[i] += f" {{tf.aliasing_output = {i} : i32}}"
    lines = [
        f"%x{j} = stablehlo.convert %arg{i} : ({narrow_types[j]}) -> {argument_types[j]}"
        for i, j in enumerate(order)
    ]
    operands = ", ".join(f"%x{index}" for index in range(len(order)))
    call_type = f"({', '.join(argument_types)}) -> ({', '.join(result_types)})"
    lines.append(f"%y:{len(result_types)} = func.call @step({operands}) : {call_type}")
    output_types = ", ".join([*result_types[1:], result_types[0]])
    results = ", ".join(f"%y#{index}" for index in [*range(1, len(result_types)), 0])
    lines.append(f"return {results} : {output_types}")
    header = f"func.func @main({', '.join(parameters)}) -> ({output_types}) {{"
    step_header = re.sub(r" \{(mhlo|tf)\.[^}]*\}", "", signature[0]).replace(
        "@main", "private @step"
    )
    functions = "\n".join([header, *lines, "}", step_header])
    prefix = re.sub(r"(?m)^module .*", "module @training_step {", module[: signature.start()])
    return prefix + functions + module[signature.end() :]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=workloads.WORKLOADS)
    parser.add_argument("--scratch", type=pathlib.Path, required=True)
    parser.add_argument("--data", help="a dataset to use in place of the synthetic one")
    parser.add_argument("--precision", default="bfloat16")
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--out", type=pathlib.Path, required=True)
    args = parser.parse_args()

    def create_context(**settings):
        return workloads.create_workload_context(args.workload, args.scratch, args.data, **settings)

    context = create_context(precision=args.precision, jit_compile="true")
    dataset = context.training_pipeline.create_dataset()
    spec, batch = dataset.element_spec, next(iter(dataset))
    module, inputs, variables = lower_step(context, spec, batch)
    args.out.write_text(move_state_first(module, len(variables)))
    arrays = {str(len(variables) + index): x.numpy() for index, x in enumerate(inputs)}
    arrays = {name: x for name, x in arrays.items() if x.nbytes <= MAX_STORED_BYTES}
    arrays["questions"] = np.sum(batch[1].weights > 0)
    if args.check:
        values = stablehlo_jax.create_arguments(args.out.read_text(), arrays)
        for variable, value in zip(variables, values, strict=False):
            variable.assign(value)
        tensors = [
            tf.cast(v, x.dtype) for v, x in zip(values[len(variables) :], inputs, strict=True)
        ]
        weights = [shard.weight.read_value() for shard in context.state.shards]
        step_functions = create_context(precision="float32", jit_compile="false").step_functions
        arrays["loss"] = step_functions.compute_gradients(
            weights, lambda _: unflatten_batch(spec, tensors[:-1]), tensors[-1]
        )[0][0]
    np.savez_compressed(args.out.with_suffix(".npz"), **arrays)


if __name__ == "__main__":
    main()
