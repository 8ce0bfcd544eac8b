"""Builds a TFRecord dataset from annotations and videos or features.

Usage: mql build --train F [--val F] [--test F] (--videos DIR | --features DIR) --out DATA
"""

from typing import Any

from tfrecords_builder.annotations.layout import TableLayout
from trainers.cli.command import Command
from trainers.cli.features import VIDEOS_HELP, define_extraction_flags
from trainers.cli.flag_set import FlagSet


def define_flags(flags: FlagSet) -> None:
    flags.add_path_list("train", "Training annotations.", required=True)
    flags.add_path_list("val", "Validation annotations. Default: hold out 10% of training videos.")
    flags.add_path_list("test", "Test annotations. Default, without --val: hold out another 10%.")
    flags.add_fields(TableLayout)
    define_source_flags(flags)
    flags.add_flag("out", "Output directory for the dataset.", required=True)
    define_extraction_flags(flags, show_defaults=False)
    flags.add_flag("answers", "Number of most frequent training answers to keep.", int, 1000)
    flags.add_flag("word_vectors", "File in GloVe's text format. Default: GloVe 840B.300d.")
    flags.add_flag("concreteness", "Ratings for the visual-word mask. Default: use POS tags.")
    flags.add_boolean("overwrite", "Replace an existing dataset.")


def define_source_flags(flags: FlagSet) -> None:
    """Defines the flags that `build` and `predict` share."""
    flags.add_path_list("videos", VIDEOS_HELP)
    description = "Directory of .npy or .npz files, or HDF5 file. With --videos, the cache."
    flags.add_flag("features", description)
    flags.add_flag("id_map", "File of '<file name> <video id>' lines (MSVD's youtube_mapping.txt).")


def run_command(**flag_values: Any) -> None:
    from tfrecords_builder.build import build_dataset
    from tfrecords_builder.records.summary import format_summary

    print(format_summary(build_dataset(**flag_values)))


COMMAND = Command("build", __doc__, define_flags, run_command)

if __name__ == "__main__":
    COMMAND.main()
