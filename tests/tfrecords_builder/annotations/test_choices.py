import json
import random

import pytest

from mql_tf.errors import MqlError
from tests.tfrecords_builder.annotations.test_formats import read_content
from tfrecords_builder.annotations.layout import TableLayout

EXPECTED_CHOICES = {"a dog", "cat", "horse"}


@pytest.mark.parametrize(
    "content",
    [
        "gif_name\tquestion\ta1\ta2\ta3\tanswer\r\nv\twho ?\ta dog\tcat\thorse\t1\r\n",
        "video,frame_count,question,answer,qid,type,a0,a1,a2\nv,9,who,1,0,CW,a dog,cat,horse",
        "Video,Question,Choices,Answer\nv,who,A  Dog | cat|Horse,CAT",
        "video,question,answer1,answer2,answer3,correct_answer\nv,who,a dog,cat,horse,cat",
        "video,question,option_b,option_c,option_a,correct\nv,who,cat,horse,a dog,B",
        "video;question;A;B;C;D;answer\nv;who;a dog;cat;horse;;(B)",
        "video,question,options,answer\nv,who,\"['a dog', 'cat', 'horse', 'cat']\",b",
        '[{"video": "v", "question": "who", "options": ["a dog", "cat", "horse"], "answer": "b"}]',
    ],
)
def test_choice_layouts(tmp_path, content):
    (row,), rejected_rows = read_content(tmp_path, content)
    assert (set(row.choices), row.answers, rejected_rows) == (EXPECTED_CHOICES, ("cat",), [])
    (row,), _ = read_content(tmp_path, content, layout=TableLayout(open_ended=True))
    assert (row.choices, row.answers) == ((), ("cat",))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("encode", [str, lambda n: f"{n + 1}.0", "abcd".__getitem__])
def test_infers_answer_encoding(tmp_path, seed, encode):
    rng = random.Random(seed)
    examples = [
        (rng.sample(["red", "blue", "two", "cat", "x"], 4), rng.randrange(4)) for _ in range(40)
    ]
    rows = [
        {"video": "v", "question": "what", "choices": c, "answer": encode(n)} for c, n in examples
    ]
    accepted_rows, _ = read_content(tmp_path, json.dumps(rows))
    assert [row.answers for row in accepted_rows] == [(choices[n],) for choices, n in examples]


@pytest.mark.parametrize(
    ("choices", "encoding", "answer"), [("x|y|z", "from_1", "x"), ("3|1|2", "text", "1")]
)
def test_rejects_ambiguous_encoding(tmp_path, choices, encoding, answer):
    content = f"video,question,choices,answer\nv,how many,{choices},1"
    with pytest.raises(MqlError, match="ambiguous. Pass --answer_is"):
        read_content(tmp_path, content)
    assert read_content(tmp_path, content, layout=TableLayout(answer_is=encoding))[0][
        0
    ].answers == (answer,)


@pytest.mark.parametrize(
    ("cells", "reason"),
    [
        ("dog|cat,cow", "the answer 'cow' matches no choice"),
        ('"dog, cat",dog', "with | between them, not 1"),
        (",dog", "from 2 to 100 different choices"),
        ("dog|cat,cat|dog", "all of its choices are correct"),
        ("dog|cat,", "the answer is empty"),
    ],
)
def test_rejects_invalid_row(tmp_path, cells, reason):
    content = f"video,question,choices,answer\nv,who,dog|cat,cat\nv,who,{cells}"
    accepted_rows, (rejected_row,) = read_content(tmp_path, content)
    assert len(accepted_rows) == 1
    assert rejected_row.location.endswith("line 3")
    assert reason in rejected_row.reason


def test_shuffles_choices(tmp_path):
    rows = [f"v,what is {index},yes {index},no {index}" for index in range(200)]
    layout = TableLayout(choices_column="answer,wrong")
    accepted_rows, _ = read_content(
        tmp_path, "\n".join(["video,question,answer,wrong", *rows]), layout=layout
    )
    assert 80 < sum(row.choices[0] in row.answers for row in accepted_rows) < 120


def test_open_ended_ignores_distractors(tmp_path):
    content = "video,question,answer,option1,option2\nv,who,cat,cow,pig\nv,how many,2,3,5"
    accepted_rows, _ = read_content(tmp_path, content, layout=TableLayout(open_ended=True))
    assert [row.answers for row in accepted_rows] == [("cat",), ("2",)]
