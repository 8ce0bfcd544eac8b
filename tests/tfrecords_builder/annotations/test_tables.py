"""Tests the generic table format in each supported file type."""

import csv
import datetime
import io
import json
import random

import openpyxl
import pytest

from mql_tf.config import limits
from mql_tf.errors import MqlError
from mql_tf.video.clip import TimeSpan
from tfrecords_builder.annotations.layout import TableLayout
from tfrecords_builder.annotations.reader import read_annotations

HEADER = ["video", "question", "answer"]
ROWS = [
    ["007", 'Who says "hi", in the café?', "null"],
    ["NA", "How many; all told?", "2"],
    ["1e5", "What is it?", "NA"],
]
EXPECTED = [(video, question, (answer.lower(),)) for video, question, answer in ROWS]


def format_csv(rows, delimiter=",", line_suffix="\n"):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=line_suffix).writerows(rows)
    return text.getvalue()


def read_content(path, content=None, **layout):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_annotations(path, TableLayout(**layout))


def get_fields(result):
    assert result[1] == []
    return [(row.video, row.question, row.answers) for row in result[0]]


ENTRIES = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
FILE_VARIANTS = {
    "commas": format_csv([HEADER, *ROWS]),
    "tabs and CRLF": format_csv([HEADER, *ROWS], "\t", "\r\n"),
    "semicolons and BOM": "\ufeffsep=;\n" + format_csv([HEADER, *ROWS], ";"),
    "unnormalized column names": format_csv([[" Video ID", "QUESTION ", "Answer"], *ROWS]),
    "blank rows": format_csv([[], HEADER, ROWS[0], ["", "", ""], [], *ROWS[1:], [" "]]),
    "title row": format_csv([["Question", "list for June"], [], HEADER, *ROWS]),
    "title like a header": format_csv([["Video", "Question", ""], HEADER, *ROWS]),
    "title like JSON": '["Final" version]\n' + format_csv([HEADER, *ROWS]),
    "joined files": format_csv([HEADER, ROWS[0]])
    + '\ufeff"Video","Question","Answer"\n'
    + format_csv(ROWS[1:]),
    "repeated header": format_csv([HEADER, ROWS[0], HEADER, *ROWS[1:]]),
    "index column and trailing cells": format_csv(
        [["", *HEADER, ""], *([9, *row, ""] for row in ROWS)]
    ),
    "spaces and case": format_csv([HEADER, *([f" {v} ", q, f" {a.upper()} "] for v, q, a in ROWS)]),
    "JSON": json.dumps(ENTRIES).replace('"2"', "2"),
    "wrapped JSON": json.dumps({"version": 1, "data": ENTRIES}, indent=1),
    "JSON Lines": "\n\n".join(map(json.dumps, ENTRIES)),
}


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_file_variants(tmp_path, variant):
    assert get_fields(read_content(tmp_path / "questions.txt", FILE_VARIANTS[variant])) == EXPECTED


def test_excel_uses_displayed_values(tmp_path):
    workbook, path = openpyxl.Workbook(), tmp_path / "book.xlsx"
    workbook.active.append(["Notes on the video", "question by question"])
    sheet = workbook.create_sheet("train")
    for row in (["My questions"], [], HEADER, [7, *ROWS[0][1:]], [*ROWS[1][:2], 2.0], ROWS[2]):
        sheet.append(row)
    sheet["A4"].number_format = "000"
    workbook.save(path)
    assert get_fields(read_content(path)) == EXPECTED
    workbook.copy_worksheet(sheet).title = "val"
    workbook["val"]["C6"] = "#N/A"
    workbook.save(path)
    with pytest.raises(MqlError, match=r"multiple sheets \(train, val\).*book.xlsx#train"):
        read_content(path)
    (rejected_row,) = read_content(f"{path}#val")[1]
    assert (rejected_row.location, rejected_row.reason) == (
        f"{path}, sheet val, row 6",
        "the answer is empty",
    )


def test_optional_columns(tmp_path):
    rows = [
        [*HEADER, "Answer 2", "Type", "Start", "End", "Tree"],
        ["a", "who runs", "Man | boy", " man", "People", "1:05", "70,5", "(S (A who) (B runs))"],
        ["a", "who sits", "cat", "", "", "", "", ""],
    ]
    (complete_row, minimal_row), _ = read_content(tmp_path / "q.csv", format_csv(rows))
    assert (complete_row.answers, complete_row.type, complete_row.span) == (
        ("man", "boy"),
        "people",
        TimeSpan(65, 70.5),
    )
    assert complete_row.tree.to_bracketed() == "(S (A who) (B runs))"
    assert (minimal_row.type, minimal_row.span, minimal_row.tree) == ("", TimeSpan(), None)


def test_excel_times_and_percentages(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append([*HEADER, "start", "end"])
    workbook.active.append(["a", "how much", 0.5, datetime.time(0, 10), datetime.time(0, 1, 5)])
    for cell, number_format in (("C2", "0%"), ("D2", "h:mm"), ("E2", "mm:ss")):
        workbook.active[cell].number_format = number_format
    workbook.save(tmp_path / "q.xlsx")
    (row,), _ = read_content(tmp_path / "q.xlsx")
    assert (row.answers, row.span) == (("50%",), TimeSpan(10, 65))


@pytest.mark.parametrize("cell", ['["Stage", "it\'s"]', """['stage', "it's"]""", "stage|it's"])
def test_multiple_answers_per_cell(tmp_path, cell):
    (row,), _ = read_content(tmp_path / "q.csv", format_csv([HEADER, ["a", "where", cell]]))
    assert row.answers == ("stage", "it's")


def test_unquoted_delimiters_and_unmatched_quotes(tmp_path):
    lines = ["video,question,answer,type", 'a,"Hi" is said by whom,man,', "a,red, or blue,red,"]
    lines += ['a,who,"man,', "b,who,boy,", 'c,how long,12",', "d,who,girl,"]
    accepted_rows, rejected_rows = read_content(tmp_path / "q.csv", "\n".join(lines))
    assert [(r.question, r.location[-1]) for r in accepted_rows] == [
        ('"Hi" is said by whom', "2"),
        ("who", "7"),
    ]
    assert [row.location[-1] for row in rejected_rows] == ["3", "4", "5", "6"]


def test_column_flags(tmp_path):
    text = format_csv([["Film", "Frage", "Antwort"], *ROWS])
    with pytest.raises(MqlError, match="no question column.*--question_column"):
        read_content(tmp_path / "q.csv", text)
    flags = {"video_column": "film", "question_column": "FRAGE", "answer_column": "Antwort"}
    assert get_fields(read_content(tmp_path / "q.csv", **flags)) == EXPECTED
    with pytest.raises(MqlError, match="no column kind .--type_column"):
        read_content(tmp_path / "q.csv", **flags, type_column="kind")


@pytest.mark.parametrize("line_suffix", ["", ","])
def test_rejects_invalid_rows(tmp_path, line_suffix):
    lines = [",".join(HEADER), "a,who,x", "a,red, or blue,red", ",who,x", "a,?,x", "a,who,"]
    accepted_rows, rejected_rows = read_content(
        tmp_path / "q.csv", "".join(f"{line}{line_suffix}\n" for line in lines)
    )
    assert len(accepted_rows) == 1
    assert sorted((r.location[-1], r.reason[:12]) for r in rejected_rows) == [
        ("3", "expected 3 c"),
        ("4", "the video is"),
        ("5", "the question"),
        ("6", "the answer i"),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "contains no questions"),
        ('video,question,answer\na,"who,x\nb,what,y\n', "line 2: .*starts with a quote"),
        ("video,question\na,who\n", "has no answers"),
        ("video,question,answer,Answer\n", "two columns named answer"),
        (bytes(range(256)), "not text in one of UTF-8.*--encoding"),
        ("video,question,answer\na,où,".encode() + b"caf\xe9", "not text in one of UTF-8"),
        (b"PAR1 truncated", "not a valid Parquet file"),
        ('[{"video": 1,\n oops', "line 2: not valid JSON"),
        (b"PK\x03\x04 truncated", "not a valid Excel workbook"),
    ],
)
def test_rejects_invalid_file(tmp_path, content, message):
    with pytest.raises(MqlError, match=message):
        read_content(tmp_path / "q.csv", content)


def test_rejects_oversized_file(tmp_path):
    with open(tmp_path / "q.csv", "wb") as file:
        file.truncate(limits.MAX_ANNOTATION_BYTES + 1)
    with pytest.raises(MqlError, match="exceeds the limit"):
        read_content(tmp_path / "q.csv")


@pytest.mark.parametrize("seed", range(6))
def test_csv_round_trip(tmp_path, seed):
    rng, alphabet = random.Random(seed), "ab é,;\t\"'\n=0"

    def generate_cell():
        return f"x{''.join(rng.choices(alphabet, k=rng.randint(0, 9)))}y"

    rows = [
        [generate_cell(), generate_cell(), generate_cell().replace("\n", " ")] for _ in range(50)
    ]
    delimiter = ",;\t"[seed % 3]
    # A cell with a line break and two delimiters is ambiguous with stray quotes, and is rejected.
    rows = [r for r in rows if not any("\n" in x and x.count(delimiter) > 1 for x in r)]
    actual = get_fields(read_content(tmp_path / "q", format_csv([HEADER, *rows], delimiter)))
    assert actual == [(v, q, (" ".join(a.split()),)) for v, q, a in rows]
