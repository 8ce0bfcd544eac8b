"""The flags that select the model of `ask`, `predict` and `serve`."""

from trainers.cli.flag_set import FlagSet


def define_model_flags(flags: FlagSet) -> None:
    flags.add_flag("model", "An export from mql export; its newest version is used.")
    flags.add_flag("server", "TF Serving: http://HOST:8501/v1/models/NAME, grpc://HOST:8500/NAME.")
    flags.add_flag("timeout", "Server request timeout in seconds.", float, 30.0)
