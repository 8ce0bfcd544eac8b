"""A fake `mql` command, and training arguments that a job file must pass on unchanged."""

import os
import sys

from trainers.job.arguments import TrainArguments

PATH_WITH_METACHARACTERS = '/shared/it\'s $(HOME) $$ `id`; "x")\n#SBATCH é\\'
ARGUMENTS = TrainArguments(
    PATH_WITH_METACHARACTERS, "mql", "gs://bucket/run", {"blind": False, "custom": "1"}
)
_FAKE_MQL = """#!/bin/bash
rank=${SLURM_PROCID:-0}
echo $$ >>pids-$rank
start_count=$(wc -l <pids-$rank)
printf '%s\\0' "$@" >arguments-$rank
env -0 >environment-$rank
echo "start $start_count"
touch started-$rank
wait_for_file() { for path; do until [[ -e $path ]]; do sleep 0.1; done; done; }
"""


def _write_executable(directory, text):
    (directory / "bin").mkdir(exist_ok=True)
    (directory / "bin/mql").write_text(text)
    (directory / "bin/mql").chmod(0o755)


def install_fake_mql(directory, body):
    """Writes `bin/mql`, which records each start in its working directory and then runs `body`."""
    _write_executable(directory, _FAKE_MQL + body)


def install_real_mql(directory):
    """Writes `bin/mql`, which records each start and then runs this source tree's `mql`."""
    root = os.path.abspath(os.path.join(__file__, "../../../.."))
    command = f'PYTHONPATH="{root}" exec "{sys.executable}" -m trainers.cli.main "$@"'
    install_fake_mql(directory, command)


def read_pids(directory, rank):
    path = directory / f"pids-{rank}"
    return list(map(int, path.read_text().split())) if path.exists() else []


def read_arguments(directory, rank):
    return (directory / f"arguments-{rank}").read_text().split("\0")[:-1]


def read_environment(directory, rank):
    items = (directory / f"environment-{rank}").read_text().split("\0")[:-1]
    return dict(item.split("=", 1) for item in items)
