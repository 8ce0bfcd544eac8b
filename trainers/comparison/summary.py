"""Writes a comparison's tables, figures and Markdown report."""

from mql_tf.io import directories, files
from mql_tf.metrics import bootstrap
from trainers.comparison.charts import create_charts
from trainers.comparison.results import Comparison
from trainers.comparison.tables import create_tables

REPORT_NAME = "report.md"
_HEADING = "# Comparison on"
_OPTIONAL_TABLES = ("differences", "variants", "companions", "set_sizes")
_OPTIONAL_OUTPUTS = (
    *(f"tables/{name}.{suffix}" for name in _OPTIONAL_TABLES for suffix in ("md", "csv", "tex")),
    *(f"figures/set_sizes.{suffix}" for suffix in ("svg", "pdf")),
)


def has_summary(directory: str) -> bool:
    path = files.join_path(directory, REPORT_NAME)
    return files.gfile.exists(path) and files.read_bytes(path).startswith(_HEADING.encode())


def validate_summary_directory(directory: str) -> None:
    """Raises unless `directory` is empty or contains a report from `write_summary`."""
    if not has_summary(directory):
        directories.validate_output_directory(directory, "", "a comparison's summary")


def write_summary(directory: str, comparison: Comparison) -> None:
    seed_note = f"Scores are means of {' or '.join(map(str, comparison.seed_counts))} seeds"
    if comparison.seed_counts == [1]:
        seed_note = "There is one seed"
    video_count = comparison.bootstrap.video_count
    sections = [
        f"{_HEADING} {comparison.split}\n",
        f"{len(comparison.questions):,} questions on {video_count:,} videos. {seed_note}. "
        "Checkpoints were selected on validation data. Intervals are from "
        f"{bootstrap.RESAMPLE_COUNT:,} resamples of the videos and the seeds; with one seed, they "
        "exclude the variance between seeds. They are not corrected for multiple comparisons. "
        "A blind model is a question-only baseline. M-S is a "
        "multi-question model evaluated one question at a time. Companions often contain the "
        "answer, so compare scores that use companions only with each other.\n",
    ]
    contents_by_path = {}
    for name, table in create_tables(comparison).items():
        markdown = table.to_markdown()
        texts = {"md": markdown, "csv": table.to_csv(), "tex": table.to_latex()}
        for extension, text in texts.items():
            contents_by_path[f"tables/{name}.{extension}"] = text.encode()
        if name != "all_differences":
            sections += [f"## {table.title}\n", markdown]
    for name, chart in create_charts(comparison).items():
        for extension in ("svg", "pdf"):
            contents_by_path[f"figures/{name}.{extension}"] = chart.render_image(extension)
        sections.append(f"![{chart.title}](figures/{name}.svg)\n")
    # Written first: `validate_summary_directory` uses `REPORT_NAME` as the marker file.
    files.write_text(files.join_path(directory, REPORT_NAME), "\n".join(sections))
    for name in _OPTIONAL_OUTPUTS:  # Removes stale outputs of an earlier comparison.
        if name not in contents_by_path:
            files.remove_path(files.join_path(directory, name))
    for name, content in contents_by_path.items():
        files.write_bytes(files.join_path(directory, name), content)
