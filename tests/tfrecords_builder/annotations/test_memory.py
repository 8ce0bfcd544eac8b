import functools
import gc
import tracemalloc

import pytest

from mql_tf.errors import MqlError
from tests import samples
from tfrecords_builder.annotations import reader
from tfrecords_builder.annotations.rows import CompressedRows, Row


def test_compressed_rows_match_list():
    rows = [Row(f"line {i}", {"a": [None, True, "\ud800"], "b": str(i)}, "e") for i in range(5000)]
    compressed_rows = CompressedRows(iter(rows))
    assert (len(compressed_rows), list(compressed_rows)) == (5000, rows)
    for index in (0, -1, slice(3), slice(4090, 4100), slice(None, None, -999), slice(0)):
        assert compressed_rows[index] == rows[index]


def test_deeply_nested_cell_is_rejected():
    cell = functools.reduce(lambda value, _: [value], range(3000), [])
    with pytest.raises(MqlError, match="line 1 or a later row is nested too deeply"):
        CompressedRows([Row("line 1", {"question": cell})])


def test_memory_per_question(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # Each row's location includes the path.
    rows = [(f"v{i // 10}", f"What is the man holding in frame {i}?", "ball") for i in range(2000)]
    reader.read_annotations(samples.write_table("warm_up.csv", rows[:1]))
    path = samples.write_table("questions.csv", rows)
    tracemalloc.start()
    try:
        annotations, _ = reader.read_annotations(path)
        gc.collect()  # Also clears the interpreter's free lists.
        retained_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(annotations) == len(rows)
    assert retained_bytes / len(rows) < 750  # The budget for a whole build is 1,000.
