"""Benchmarks mql-tf against PyTorch baselines in alternating rounds, and prints the ratios.

    python benchmarks/speed.py --baseline torch_baseline.py --torch_python PYTHON \\
        --videos DIR --msvd DIR

Each measurement is the median step of a separate process. A short trial of each baseline setting
selects the fastest. With --stablehlo, it times the modules of `stablehlo.py` on a GPU under JAX,
and needs no TensorFlow. Requires an idle machine.
"""

import argparse
import json
import pathlib
import statistics
import subprocess
import sys
import tempfile
from typing import NamedTuple

DIRECTORY = pathlib.Path(__file__).parent
IMAGES_PER_VIDEO = 16 * 21  # Each of 16 frames, and its 20 regions.
PRECISIONS = ("--precision bf16", "--precision fp32")
HAS_BFLOAT16 = "import torch; print(int(torch.ops.mkldnn._is_mkldnn_bf16_supported()))"


class Benchmark(NamedTuple):
    baseline_workload: str
    baseline_variants: list[str]
    gflop: float = 0  # Of a training step's matrix multiplications, per question.


def create_htreemn_benchmark(questions_per_video):
    # Forward and backward FLOPs. Per frame: the LSTM's input and recurrent kernels, and the keys.
    # Per question: 28 matmuls of 1024 × 1024 at 13 nodes, 8 word embeddings, and the classifier.
    frame_flops = 4 * 4096 * 4096 + 6 * 512 * 4096 + 6 * 1024**2
    question_flops = 6 * 29 * 1024**2 + 4 * 8 * 300 * 1024
    return Benchmark(
        f"htreemn --questions_per_video {questions_per_video}",
        [f"{flag} --walk {walk}" for flag in PRECISIONS for walk in ("levels", "recursive")],
        (60 * frame_flops / questions_per_video + question_flops) / 1e9,
    )


COMPILED_VARIANTS = [f"{flag} {option}" for flag in PRECISIONS for option in ("", "--compile")]
SIGLIP_VARIANTS = ["--batch_size 4", "--batch_size 16", "--batch_size 4 --attention eager"]
SIGLIP_VARIANTS += ["--batch_size 8 --compile"]
MQL_FLOPS_PER_TOKEN = 6 * 6 * (12 * 1024**2 + 2 * 341 * 1024) + 4 * 4096 * 1024
BENCHMARKS = {
    "htreemn8": create_htreemn_benchmark(8),
    "htreemn1": create_htreemn_benchmark(1),
    "mql": Benchmark("mql", COMPILED_VARIANTS, 341 * MQL_FLOPS_PER_TOKEN / 5 / 1e9),
    "vgg16": Benchmark("vgg", COMPILED_VARIANTS),
    "siglip": Benchmark("", SIGLIP_VARIANTS),
}


def run_benchmark(program, flags=""):
    output = subprocess.run([*program, *flags.split()], capture_output=True, text=True)
    if output.returncode:
        sys.exit(f"{program} {flags} failed:\n{output.stderr}")
    return json.loads(output.stdout)


def format_range(values, style):
    low, median, high = (format(f(values), style) for f in (min, statistics.median, max))
    return f"{median} ({low} to {high})"


def create_commands(name, args):
    """Returns mql-tf's command and the baseline's, without a step count or a baseline variant."""
    baseline = [args.torch_python, args.baseline, *BENCHMARKS[name].baseline_workload.split()]
    if args.stablehlo:
        program = [sys.executable, DIRECTORY / "stablehlo_jax.py", args.stablehlo / f"{name}.mlir"]
        return program, [*baseline, "--device", "cuda"]
    if BENCHMARKS[name].gflop:
        return [sys.executable, DIRECTORY / "product.py", name, "--scratch", args.scratch], baseline
    if name == "siglip":
        baseline = [args.torch_python, DIRECTORY / "siglip_baseline.py", "--videos", args.videos]
        if run_benchmark([args.torch_python, "-c", HAS_BFLOAT16]):
            baseline += ["--precision", "bf16"]
    flags = ["--backbone", name, "--videos", args.videos]
    return [sys.executable, DIRECTORY / "extraction.py", *flags], baseline


def compare_to_baseline(name, args):
    """Returns the baseline's throughput."""
    (program, baseline), benchmark = create_commands(name, args), BENCHMARKS[name]
    trials = {}
    for variant in benchmark.baseline_variants:
        trial = run_benchmark(baseline, f"{variant} --steps {max(args.steps // 5, 1)}")
        trials[variant] = trial["per_second"]
        print(f"  trial of the baseline with {variant}: {trials[variant]:.2f}/s", flush=True)
    commands = program, [*baseline, *max(trials, key=trials.get).split()]
    rounds = [
        [run_benchmark(command, f"--steps {args.steps}") for command in commands]
        for _ in range(args.rounds)
    ]
    for label, results in zip(("mql-tf", "baseline"), zip(*rounds, strict=True), strict=True):
        throughput = format_range([result["per_second"] for result in results], ",.2f")
        peak_mb = max(result.get("peak_mb", 0) for result in results)
        print(f"  {label}: {throughput} per second" + (f", {peak_mb:,} MB" if peak_mb else ""))
    if "matmul_gflops" in rounds[0][0]:
        rates = [ours["matmul_gflops"] for ours, _ in rounds]
        fractions = [x["per_second"] * benchmark.gflop / x["matmul_gflops"] for x, _ in rounds]
        print(f"  {format_range(fractions, '.0%')} of {format_range(rates, '.0f')} GFLOP/s")
    ratios = [ours["per_second"] / theirs["per_second"] for ours, theirs in rounds]
    print(f"{name}: {format_range(ratios, '.2f')}×\n", flush=True)
    return statistics.median(theirs["per_second"] for _, theirs in rounds)


def run_benchmarks(args):
    for name in args.only:
        if name == "input":
            program = [sys.executable, DIRECTORY / "product.py", "--scratch", args.scratch]
            for model in ("htreemn", "mql"):
                fraction = run_benchmark(program, f"input --model {model} --steps 16")[
                    "wait_fraction"
                ]
                print(f"input: {model} waits for {fraction:.1%} of its time", flush=True)
        elif name == "commands":
            flags = ["--videos", args.videos, "--msvd", args.msvd]
            subprocess.run([sys.executable, DIRECTORY / "commands.py", *flags], check=True)
        else:
            baseline_throughput = compare_to_baseline(name, args)
            if name == "vgg16":
                result = run_benchmark(create_commands(name, args)[0], "--regions 20")
                videos_per_second = result["per_second"] / 16
                speedup = videos_per_second * IMAGES_PER_VIDEO / baseline_throughput
                print(f"regions: {videos_per_second:.2f} videos/s, {speedup:.1f}×", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    benchmark_names = [*BENCHMARKS, "input", "commands"]
    parser.add_argument("--baseline", required=True)
    parser.add_argument("--torch_python", required=True, help="Python with torch and transformers")
    parser.add_argument("--videos", help="directory of 6 or more videos")
    parser.add_argument("--msvd", help="MSVD-QA's JSON files and features/")
    parser.add_argument("--only", nargs="+", choices=benchmark_names, default=benchmark_names)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=5, help="steps or videos per round")
    parser.add_argument("--scratch", help="directory that caches the synthetic datasets")
    parser.add_argument("--stablehlo", type=pathlib.Path, help="directory of WORKLOAD.mlir files")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        args.scratch = args.scratch or temporary_directory
        run_benchmarks(args)


if __name__ == "__main__":
    main()
