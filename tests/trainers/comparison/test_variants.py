"""Tests `mql runs`, and `mql compare` with lists of values and existing runs."""

import csv
import json
import shutil

import pytest

from mql_tf.errors import MqlError
from mql_tf.io import files
from tests import samples
from tests.color_task import SETTINGS
from tests.fast_model import REFERENCE
from trainers.cli import compare as compare_command
from trainers.cli import runs as runs_command
from trainers.comparison.experiments import plan_experiments


def run_compare(*arguments, **flags):
    _, values = compare_command.COMMAND.parse_arguments(
        [*map(str, arguments), *samples.format_flags(flags)]
    )
    compare_command.run_command(**values)


def read_table(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def test_lists_form_a_grid_for_the_models_that_have_the_setting():
    overrides = {"heads": [2, 4], "width": [16, 32], "dropout": [0.5]}
    plan = plan_experiments(["simple", "sql"], ["sql"], [], "default", overrides, 99)
    assert [experiment.run_name for experiment in plan.experiments] == [
        *("simple-width=16", "simple-width=32", "sql-heads=2-width=16", "sql-heads=2-width=32"),
        *("sql-heads=4-width=16", "sql-heads=4-width=32", "sql-blind"),
    ]
    assert plan.experiments[-1].settings == {"heads": 2, "width": 16, "dropout": 0.5, "blind": True}
    flags = [
        "--data=a",
        "--out=b",
        "--normalize=true,false",
        "--readout=concat,attention",
        "--width=8",
    ]
    _, values = compare_command.COMMAND.parse_arguments(flags)
    assert [values[n] for n in ("normalize", "readout", "width")] == [
        [True, False],
        ["concat", "attention"],
        8,
    ]


def test_variants_existing_runs_and_listing(color_task, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    flags = SETTINGS | {"learning_rate": "0,0.02", "models": REFERENCE, "blind": "none", "seeds": 1}
    run_compare(data=color_task.data, out="grid", **flags)
    [row] = read_table("grid/val/tables/variants.csv")
    assert (row["Model"], row["Verdict"]) == ("MeanPooling, learning_rate=0.02", "higher")

    first_path = tmp_path / "grid/runs/MeanPooling-learning_rate=0.0-seed0"
    manifest_path = shutil.copytree(first_path, str(first_path)[:-1] + "1") + "/run.json"
    manifest = json.loads(files.read_text(manifest_path))
    manifest["train_config"]["seed"] = 1
    files.write_json(manifest_path, manifest)
    paths = sorted(tmp_path.glob("grid/runs/*"))
    modification_times = {path: path.stat().st_mtime_ns for path in tmp_path.glob("grid/runs/*/*")}
    run_compare("--runs", *paths, data=color_task.data, out="runs", split="val")
    [run_row] = read_table("runs/val/tables/variants.csv")
    assert run_row["Difference"] == row["Difference"]
    assert run_row["Against"].endswith("=0.0-seed0 and 1 more")
    assert modification_times == {
        path: path.stat().st_mtime_ns for path in tmp_path.glob("grid/runs/*/*")
    }
    with pytest.raises(MqlError, match="is not a run"):
        run_compare(runs="grid", data=color_task.data, out="runs")

    capsys.readouterr()
    (tmp_path / "corrupt").mkdir()
    (tmp_path / "corrupt/run.json").write_text("{")
    runs_command.run_command([], json="runs.json")
    output, runs = capsys.readouterr(), json.loads((tmp_path / "runs.json").read_text())
    assert [run["settings"]["learning_rate"] for run in runs] == [0.02, 0, 0]
    accuracy = float(read_table("runs/val/tables/overall.csv")[-1]["Accuracy"]) / 100
    assert runs[0]["val_accuracy"] == pytest.approx(accuracy, abs=1e-4)
    lines = output.out.splitlines()
    assert f" {100 * accuracy:.1f} " in lines[1] and lines[1].endswith(" learning_rate=0.02")
    assert "width" not in output.out and "Skipped: corrupt/run.json" in output.err
