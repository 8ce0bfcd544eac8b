"""Tests the layouts, cell syntaxes and encodings in which other tools save tables."""

import json
import random

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from mql_tf.errors import MqlError
from mql_tf.video.clip import TimeSpan
from tests.tfrecords_builder.annotations.test_tables import (
    ENTRIES,
    EXPECTED,
    HEADER,
    ROWS,
    format_csv,
    get_fields,
    read_content,
)
from tfrecords_builder.annotations.reader import read_annotations

COLUMNS = {name: [entry[name] for entry in ENTRIES] for name in HEADER}


def create_conversation(entry, role_key, text_key, roles):
    turns = zip(roles, ("Be brief.", f"<video>\n{entry['question']}", entry["answer"]), strict=True)
    return [{role_key: role, text_key: text} for role, text in turns]


LAYOUTS = {
    "JSON Lines of arrays": "\r\n".join(map(json.dumps, [HEADER, *ROWS])),
    "array of arrays": json.dumps([HEADER, *ROWS]),
    "keyed by id": json.dumps(dict(zip("xyz", ENTRIES, strict=True))),
    "keyed by column": json.dumps(COLUMNS),
    "pandas default": json.dumps({name: dict(enumerate(x)) for name, x in COLUMNS.items()}),
    "pandas split": json.dumps({"columns": HEADER, "index": [0, 1, 2], "data": ROWS}),
    "wrapped with a count": json.dumps({"questions": 3, "Data": ENTRIES}),
    "several lists": json.dumps({"licenses": [{"name": "x"}], "annotations": ENTRIES}),
    "LLaVA": json.dumps(
        [
            {
                "video": x["video"],
                "conversations": create_conversation(
                    x, "from", "value", ("system", "human", "gpt")
                ),
            }
            for x in ENTRIES
        ]
    ),
    "messages in CSV": format_csv(
        [["video", "messages"]]
        + [
            [x["video"], create_conversation(x, "role", "content", ("system", "user", "assistant"))]
            for x in ENTRIES
        ]
    ),
    "Windows-1252": format_csv([HEADER, *ROWS], ";", "\r\n").encode("cp1252"),
    "UTF-16": format_csv([HEADER, *ROWS], "\t", "\r\n").encode("utf-16"),
    "UTF-16 JSON": json.dumps(ENTRIES, ensure_ascii=False).encode("utf-16"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(tmp_path, layout):
    assert get_fields(read_content(tmp_path / "q", LAYOUTS[layout])) == EXPECTED


def test_parquet(tmp_path):
    columns = COLUMNS | {"video": [{"bytes": b"\xff", "path": x} for x in COLUMNS["video"]]}
    columns |= {
        "answer": [[x] for x in COLUMNS["answer"]],
        "start": np.float32([0.1, np.nan, np.nan]),
    }
    columns["created"] = np.array([1, 2, 3], "datetime64[ns]")
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "q")
    result = read_content(tmp_path / "q")
    assert get_fields(result) == EXPECTED
    assert [row.span for row in result[0]] == [TimeSpan(0.1), TimeSpan(), TimeSpan()]


def test_conversation_with_several_turns(tmp_path):
    texts = zip(["human", "gpt"] * 2, ["Who?\n<image>", "a|b", "Where?", "park"], strict=True)
    entry = {"id": 7, "video": "v", "conversations": [{"from": r, "value": t} for r, t in texts]}
    rows, _ = read_content(tmp_path / "q", json.dumps([entry]))
    assert [(x.id, x.question, x.answers) for x in rows] == [
        ("7_1", "Who?", ("a|b",)),
        ("7_2", "Where?", ("park",)),
    ]


def test_encoding_is_reported_or_named(tmp_path, capsys):
    text = format_csv([HEADER, ["v", "Where?", "Kraków"], ["v", "Who?", "Michał"]])
    assert get_fields(read_content(tmp_path / "q", text.encode("cp1250"), encoding="cp1250"))[1][
        2
    ] == ("michał",)
    assert not capsys.readouterr().err
    read_content(tmp_path / "q", text.replace("ł", "l").encode("cp1252"))
    assert "read as Windows-1252. If 'Kraków' is wrong, pass --encoding" in capsys.readouterr().err
    for encoding in ("utf-8", "nonexistent"):
        with pytest.raises(MqlError, match=f"cannot be read with --encoding {encoding}"):
            read_content(tmp_path / "q", encoding=encoding)


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("[2, 3.0, -1.50]", ("2", "3", "-1.50")),
        ("[4 5 -6]", ("4", "5", "-6")),
        ("[np.int64(2), np.str_('a'), nan]", ("2", "a")),
        ('{"choices": ["kite", "bird"]}', ("kite", "bird")),
        ("[{'answer': 'net', 'answer_confidence': 'yes', 'answer_id': 1}]", ("net",)),
        ('{"text": ["kite"], "answer_start": [4]}', ("kite",)),
        ("{'text': array(['man', 'boy'], dtype=object), 'start': array([4])}", ("man", "boy")),
        ("[{'answer': 'net'}\n {'answer': 'mesh'}]", ("net", "mesh")),
        ("('park', 'garden')", ("park", "garden")),
        ("(1, 2)", ("(1, 2)",)),
        ("[laughs]", ("[laughs]",)),
        ("[2 + 2]", ("[2 + 2]",)),
        ("{1, 2}", ("{1, 2}",)),
        ("2.0|2|#N/A|web 2.0", ("2", "web 2.0")),
    ],
)
def test_cell_syntaxes(tmp_path, cell, expected):
    [(_, _, answers)] = get_fields(
        read_content(tmp_path / "q", format_csv([HEADER, ["v", "who", cell]]))
    )
    assert answers == expected


@pytest.mark.parametrize("seed", range(5))
def test_serialized_lists_round_trip(tmp_path, seed):
    rng = random.Random(seed)
    items = [f"x{''.join(rng.choices('ab é犬,|[]\'"\\', k=6))}{index}" for index in range(30)]
    cells = [json.dumps(items), repr(items), str(np.array(items))]
    fields = get_fields(
        read_content(tmp_path / "q", format_csv([HEADER, *(["v", "who", x] for x in cells)]))
    )
    assert [answers for _, _, answers in fields] == [tuple(" ".join(x.split()) for x in items)] * 3


@pytest.mark.parametrize(
    ("choices", "answer"),
    [
        (["A. kite", "B. boat", "C. dog"], "B"),
        (["(A) kite", "(B) boat", "(C) dog"], "(B) boat"),
        (["A) kite", "B) boat", "C) dog"], "boat"),
        ("A. kite, B. boat\nC. dog", "B."),
        ({"A": "kite", "C": "boat", "D": "dog"}, "C"),
        ({"text": ["kite", "boat", "dog"], "label": ["B", "A", "C"]}, "A"),
        ({"C": "dog", "A": "kite", "B": "boat"}, "B"),
        ({"text": ["kite", "boat", "dog"], "label": ["A", "B", "C"]}, "B"),
        ([{"choice_id": i, "choice": x} for i, x in enumerate(["kite", "boat", "dog"])], "boat"),
    ],
)
def test_choice_syntaxes(tmp_path, choices, answer):
    entry = {"video": "v", "question": "What sails?", "options": choices, "answer": answer}
    [row], _ = read_content(tmp_path / "q", json.dumps([entry]))
    assert (sorted(row.choices), row.answers) == (["boat", "dog", "kite"], ("boat",))


def test_initials_are_not_labels(tmp_path):
    entry = {
        "video": "v",
        "question": "Who?",
        "options": ["A. Smith", "J. Doe"],
        "answer": "J. Doe",
    }
    assert read_content(tmp_path / "q", json.dumps([entry]))[0][0].answers == ("j. doe",)


@pytest.mark.parametrize("answer", ["5 €", "→", "✓", "ça"])
def test_utf8_is_never_read_as_windows_1252(tmp_path, answer):
    content = format_csv([HEADER, *[["v", "Combien ça coûte ?", answer]] * 10])
    assert get_fields(read_content(tmp_path / "q", content))[0][2] == (answer,)


def test_later_row_does_not_replace_the_header(tmp_path):
    lines = ["video,question,a", "v1,who,man", "v2,what,dog", "video,Question?,answer"]
    (tmp_path / "q").write_text("\n".join(lines))
    rows, _ = read_annotations(tmp_path / "q", require_answers=False)
    assert [row.question for row in rows] == ["who", "what", "Question?"]


def test_spreadsheet_error_is_not_a_time(tmp_path):
    _, [row] = read_content(tmp_path / "q", "video,question,answer,end\nv,who,man,#VALUE!")
    assert row.reason == "the end is the spreadsheet error #VALUE!"


def test_tvqa(tmp_path):
    entry = {"vid_name": "v", "q": "Who?", "a0": "Amy", "a1": "Raj", "answer_idx": 0, "qid": 0}
    entries = [entry | {"ts": "76.01-84.2"}, entry | {"ts": "NaN-NaN", "vid_name": "w"}]
    rows, _ = read_content(tmp_path / "q", "\n".join(map(json.dumps, entries)))
    assert [(x.id, x.span, x.answers) for x in rows] == [
        ("v_0", TimeSpan(76.01, 84.2), ("amy",)),
        ("w_0", TimeSpan(), ("amy",)),
    ]
    assert read_content(tmp_path / "q", whole_videos=True)[0][0].span == TimeSpan()
    rows, _ = read_content(tmp_path / "q", json.dumps([entry | {"ts": "2024-01-31"}]))
    assert (rows[0].id, rows[0].span) == ("0", TimeSpan())


def test_every_unusable_row_is_counted(tmp_path):
    lines = [
        "video,question,answer",
        'a,"who is,x',
        "b,what, then,y",
        'c,how long is 12",z',
        "d,who,#N/A",
    ]
    lines += [
        "Video,Question?,Answer.",
        "video,question",
        'e,"who, then,',
        'is it",man',
        "f,who,{'a1': 2}",
    ]
    rows, rejected_rows = read_content(tmp_path / "q", "\n".join(lines))
    assert [row.question for row in rows] == ["Question?", "who, then,\nis it"]
    assert sorted((int(row.location.split()[-1]), row.reason[:30]) for row in rejected_rows) == [
        *((number, "unmatched quotes join lines 2 ") for number in (2, 3, 4)),
        (5, "the answer is empty"),
        (7, "expected 3 cells, got 2"),
        (10, "the answer is an object with t"),
    ]
