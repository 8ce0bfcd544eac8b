import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from mql_tf.errors import MqlError
from mql_tf.io import files


def test_failed_write_preserves_old_file(tmp_path):
    files.write_bytes(path := tmp_path / ("a" * 250), b"old")
    with pytest.raises(KeyboardInterrupt), files.replace_atomically(path) as temporary_path:
        files.gfile.GFile(temporary_path, "wb").write(b"half")
        raise KeyboardInterrupt
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_write_to_symlink_and_fifo(tmp_path):
    (tmp_path / "link").symlink_to("target")
    files.write_bytes(tmp_path / "link", b"new")
    assert (tmp_path / "target").read_bytes() == b"new"
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    files.write_bytes(tmp_path / "pipe", b"sent")
    assert os.read(reader, 9) == b"sent"
    os.close(reader)


def test_non_utf8_name_is_rejected(tmp_path):
    (tmp_path / os.fsdecode(b"caf\xe9.txt")).touch()
    with pytest.raises(MqlError, match="is not UTF-8: b'caf"):
        files.list_directory(tmp_path)


def test_read_during_atomic_replacement(tmp_path):
    path, contents = tmp_path / "status.json", [b"a" * 10, b"b" * 5000]
    files.write_bytes(path, contents[0])
    with ThreadPoolExecutor(1) as executor:
        writes = [executor.submit(files.write_bytes, path, contents[i % 2]) for i in range(300)]
        while not writes[-1].done():
            assert files.read_bytes(path) in contents
