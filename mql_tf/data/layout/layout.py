"""A batch's index tensors, with which a model needs no ragged op and no data-dependent shape."""

from typing import NamedTuple

from mql_tf.data.layout.choices import ChoiceList, ChoiceSizes
from mql_tf.data.layout.groups import Groups
from mql_tf.data.layout.tree_schedule import ScheduleSizes, TreeSchedule
from mql_tf.data.layout.word_packing import PackingSizes, WordPacking


class Layout(NamedTuple):
    packing: WordPacking
    question_groups: Groups  # By video.
    word_groups: Groups
    trees: TreeSchedule | None
    choices: ChoiceList | None


class LayoutSizes(NamedTuple):
    packing: PackingSizes
    trees: ScheduleSizes
    choices: ChoiceSizes
