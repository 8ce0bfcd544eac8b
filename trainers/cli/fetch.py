"""Downloads every pretrained asset into the cache, for offline use.

Usage: mql fetch

The cache is $MQL_CACHE, or ~/.cache/mql-tf.
"""

from trainers.cli.command import Command


def run_command() -> None:
    from mql_tf.pretrained import assets

    for path in assets.fetch_all():
        print(path)


COMMAND = Command("fetch", __doc__, lambda flags: None, run_command, needs_tensorflow=False)

if __name__ == "__main__":
    COMMAND.main()
