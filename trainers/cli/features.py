"""Extracts frame and region features from videos. Rerun the command to resume.

Usage: mql features --videos DIR --out DIR
"""

from typing import Any

from mql_tf.config.features import FeatureConfig
from trainers.cli.command import Command
from trainers.cli.flag_set import FlagSet

VIDEOS_HELP = "Directory of videos, images or frame directories, searched recursively."


def define_flags(flags: FlagSet) -> None:
    flags.add_path_list("videos", VIDEOS_HELP, required=True)
    flags.add_flag("out", "Output directory for <video id>.npy files.", required=True)
    define_extraction_flags(flags, show_defaults=True)
    flags.add_boolean("overwrite", "Replace features extracted with different settings.")


def define_extraction_flags(flags: FlagSet, show_defaults: bool) -> None:
    """Defines the flags that `features` and `build` share."""
    define_stills_flag(flags)
    flags.add_fields(FeatureConfig, show_defaults)
    description = "Compute dtype; auto selects bfloat16 if the hardware supports it."
    flags.add_flag("precision", description, str, "auto", choices=("auto", "float32", "bfloat16"))
    description = "How to handle a malformed row or a missing or unreadable video."
    flags.add_flag("on_missing", description, default="error", choices=("error", "skip"))
    define_beam_flags(flags)


def define_stills_flag(flags: FlagSet) -> None:
    flags.add_boolean("stills", "Treat every image as a video, even numbered frames.")


def define_beam_flags(flags: FlagSet) -> None:
    flags.add_flag("beam", "Run on Apache Beam with these pipeline options, as one quoted string.")
    description = "Run a local Beam runner without network isolation: other hosts can reach it."
    flags.add_boolean("expose_ports", description)


def run_command(
    videos: list[str],
    out: str,
    stills: bool,
    precision: str,
    on_missing: str,
    overwrite: bool,
    expose_ports: bool,
    beam: str | None = None,
    **settings: Any,
) -> None:
    from mql_tf.features import cache
    from mql_tf.video import discovery
    from tfrecords_builder.beam import create_executor

    result = cache.extract_features(
        discovery.find_videos(videos, stills),
        out,
        FeatureConfig(**settings),
        precision=precision,
        skip_unreadable=on_missing == "skip",
        overwrite=overwrite,
        executor=create_executor(beam, out, videos, expose_ports),
    )
    for reason in result.errors.values():
        print(f"Skipped: {reason}")
    count_summary = f"{result.extracted_count} extracted, {result.reused_count} reused"
    print(f"{out}: {count_summary}, {len(result.errors)} skipped.")


COMMAND = Command("features", __doc__, define_flags, run_command)

if __name__ == "__main__":
    COMMAND.main()
