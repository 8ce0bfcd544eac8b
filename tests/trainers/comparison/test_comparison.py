import csv
import io
import xml.etree.ElementTree

import markdown_it
import numpy as np
import pytest

from mql_tf.io.table_formats import Table
from mql_tf.metrics.bootstrap import Bootstrap
from mql_tf.metrics.scores import Prediction
from trainers.comparison import summary
from trainers.comparison.experiments import plan_experiments
from trainers.comparison.results import MOST_FREQUENT, Comparison, ExperimentResult
from trainers.reports.figures import Chart, Series

MARKUP_SAMPLES = [
    "<script>alert(1)</script>",
    "=cmd|' /c calc'!A1",
    r"$\input{x}$ 5% *a* _b_ [c](d) &lt;",
]


def test_bootstrap_resamples_videos():
    """Repeating each video's score 10 times must not narrow the confidence interval."""
    scores = np.random.default_rng(0).random(400) < 0.3
    estimate = Bootstrap(np.repeat(np.arange(400), 10).astype(str)).estimate_mean(
        np.repeat(scores, 10)
    )
    margin = 1.96 * scores.std() / np.sqrt(400)
    assert estimate == pytest.approx(scores.mean() + np.array([0, -margin, margin]), abs=0.005)


def test_paired_difference_interval():
    rng, bootstrap = np.random.default_rng(0), Bootstrap(list(map(str, range(200))))
    baseline_scores = (rng.random(200) < 0.5).astype(float)
    treatment_scores = np.maximum(baseline_scores, rng.random(200) < 0.1)
    assert (
        bootstrap.estimate_mean(treatment_scores).lower_bound
        < bootstrap.estimate_mean(baseline_scores).upper_bound
    )
    assert bootstrap.estimate_mean(treatment_scores - baseline_scores).lower_bound > 0
    assert bootstrap.estimate_mean(treatment_scores, baseline_scores > 0) == (1, 1, 1)


def test_default_experiment_plan():
    plan = plan_experiments(
        ["e_sa", "mql", "sql"], None, None, "default", {"heads": 2, "batch_size": 12}, 9
    )
    experiments = {experiment.name: experiment for experiment in plan.experiments}
    assert [name for name in experiments if "blind" in name] == ["e_sa, blind", "mql, blind"]
    assert plan.names_by_set_size == {**{n: f"mql, M_Q = {n}" for n in (1, 2, 3, 4)}, 5: "mql"}
    assert experiments["mql, M_Q = 2"].settings == {"heads": 2, "batch_size": 30, "set_size": 2}
    assert experiments["mql, M-S"].run_name == "mql" and "heads" not in experiments["e_sa"].settings


def test_set_size_sweep_scales_batch_size():
    plan = plan_experiments(["mql"], [], [2], "default", {}, 480)  # 24 steps of 20 questions.
    assert plan.names_by_set_size == {2: "mql, M_Q = 2", 5: "mql"}
    assert plan.experiments[-1].settings["batch_size"] == 10


def test_user_text_is_escaped():
    table = Table("t", ["type", "gain"], [[text, -1.25] for text in [*MARKUP_SAMPLES, "a\nb"]])
    tokens = markdown_it.MarkdownIt().enable("table").parse(table.to_markdown())
    inline_tokens = [token.children for token in tokens if token.type == "inline"]
    assert [[(c.type, c.content) for c in cell] for cell in inline_tokens[2:8:2]] == [
        [("text", t)] for t in MARKUP_SAMPLES
    ]
    rows = list(csv.reader(io.StringIO(table.to_csv())))
    assert rows[1:3] == [[MARKUP_SAMPLES[0], "-1.25"], [f"'{MARKUP_SAMPLES[1]}", "-1.25"]]
    latex = r"\$\textbackslash{}input\{x\}\$ 5\% {*}a{*} \_b\_ {[}c](d) \&lt; & -1.2 \\"
    assert table.to_latex().splitlines()[7:9] == [latex, r"a b & -1.2 \\"]
    svg = Chart(
        "t", "x", "y", [Series("", ["<b>&\x01", r"$\frac$", "犬"], [1, 2, 3])]
    ).render_image()
    assert {"<b>&", r"$\frac$", "犬"} < {*xml.etree.ElementTree.fromstring(svg).itertext()}


def test_set_size_table_has_paired_differences(tmp_path):
    plan = plan_experiments(["mql"], [], [1], "default", {}, 480)
    history, results = [{"epoch": 1, "val_accuracy": 0.5, "seconds": 60}], {}
    for experiment in plan.experiments:
        answer = "a" if experiment.uses_companions else "b"
        predictions = [Prediction(v, v, "who", "who", 1, ["a"], answer, 1.0, False) for v in "xy"]
        results[experiment.name] = ExperimentResult.from_predictions(
            experiment, [predictions], [history]
        )
    comparison = Comparison("test", predictions, results, plan.names_by_set_size)
    summary.write_summary(str(tmp_path), comparison)
    with open(tmp_path / "tables/set_sizes.csv", newline="") as file:
        rows = [(row["M_Q"], row["Gain"], row["Verdict"]) for row in csv.DictReader(file)]
    assert rows == [("1", "", ""), ("5", "100.0", "higher")]
    report = (tmp_path / summary.REPORT_NAME).read_text()
    assert (
        "| mql | yes | mql, M_Q = 1 | no | 100.0 |" in report and "figures/set_sizes.svg" in report
    )


def test_every_multi_question_model_has_a_control():
    plan = plan_experiments(["mql", "san_mql"], [], [1, 2], "default", {"batch_size": 4}, 480)
    controls = {x.name: x.settings for x in plan.experiments if x.role == "control"}
    settings = {"set_size": 1, "batch_size": 20}
    assert controls == {"mql, M_Q = 1": settings, "san_mql, M_Q = 1": settings}


def test_report_counts_videos_not_clips(tmp_path, monkeypatch):
    predictions = [
        Prediction(video, video, "who", "who", 1, ["a"], "a", 1.0, False)
        for video in ("v1@0-1", "v1@1-2", "v2")
    ]
    result = ExperimentResult.from_predictions(MOST_FREQUENT, [predictions], histories=[])
    comparison = Comparison("test", predictions, {MOST_FREQUENT.name: result}, {})
    monkeypatch.setattr(summary, "create_charts", lambda _: {})
    summary.write_summary(str(tmp_path), comparison)
    assert "3 questions on 2 videos" in (tmp_path / summary.REPORT_NAME).read_text()
