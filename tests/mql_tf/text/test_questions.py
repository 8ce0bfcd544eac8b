import random

import nltk
import pytest
import spacy
from spacy.tokens import Doc

from mql_tf.errors import MqlError
from mql_tf.pretrained import assets
from mql_tf.text.parsing import constituency, parser
from mql_tf.text.parsing.user_trees import align_trees
from mql_tf.text.questions import tokenize_questions
from mql_tf.text.tokenizer import tokenize_texts
from tfrecords_builder.annotations.concreteness import read_ratings


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("What's the MAN’s hat?", "what 's the man 's hat"),
        ("who can't  ride\u00a0a T-shirt , ok ? ?", "who ca n't ride a t - shirt , ok"),
        ("Is the café 3.5 km from the U.S.?", "is the café 3.5 km from the u.s."),
    ],
)
def test_tokenize_texts(text, tokens):
    assert tokenize_texts([text]) == [tuple(tokens.split())]


@pytest.mark.parametrize(
    ("text", "message"),
    [("?", "no words"), ("a " * 129, "129 tokens"), ("a" * 10**7, "characters")],
)
def test_invalid_question_is_rejected(text, message):
    with pytest.raises(MqlError, match=message):
        tokenize_questions([text])


def test_parse_tree_and_visual_mask(tmp_path):
    tokens = tokenize_questions(["What is the woman holding in the pot?"])
    (parse,) = parser.parse_questions(tokens)
    assert parse.tree.to_bracketed() == (
        "(SBARQ (WP what) (SQ (VBZ is) (NP (DT the) (NN woman)) "
        "(VP (VBG holding) (PP (IN in) (NP (DT the) (NN pot))))))"
    )
    assert [i for i, is_visual in enumerate(parse.visual_mask) if is_visual] == [3, 4, 7]
    (tmp_path / "r.txt").write_text("Word\tConc.M\nhold\t2.9\nin\t3\nnull\t2\n")
    (rated_parse,) = parser.parse_questions(tokens, read_ratings(tmp_path / "r.txt"))
    assert [i for i, is_visual in enumerate(rated_parse.visual_mask) if is_visual] == [3, 5, 7]


def test_brackets_and_backslashes_are_escaped():
    (parse,) = parser.parse_questions(tokens := tokenize_questions(["who (or what) is in c:\\"]))
    leaves = nltk.Tree.fromstring(parse.tree.to_bracketed()).leaves()
    assert " ".join(leaves) == "who -LRB- or what -RRB- is in c : \\"
    assert align_trees([parse.tree.to_bracketed()], tokens) == [parse.tree]


def assert_valid_tree(tree, words):
    assert [leaf.word for leaf in tree.get_leaves()] == list(words)
    *non_root_parents, root = parents = tree.get_parent_indices()
    assert root == -1 and all(parent > node for node, parent in enumerate(non_root_parents))
    assert all(parents.count(node) > 1 for node in range(len(words), len(parents)))


@pytest.mark.parametrize("seed", range(5))
def test_random_dependency_parse_yields_valid_tree(seed):
    rng = random.Random(seed)
    tags = ["NN", "VBZ", "WP", "WRB", "IN", "JJ", "DT", "MD", "CC", ","]
    relations = ["nsubj", "aux", "det", "cc", "conj", "mark", "compound", "case", "ROOT", "amod"]
    for _ in range(200):
        order = rng.sample(range(word_count := rng.randint(1, 15)), word_count)
        heads = {word: rng.choice(order[: index + 1]) for index, word in enumerate(order)}
        words = [
            constituency.Word(str(i), rng.choice(tags), rng.choice(relations), heads[i])
            for i in range(word_count)
        ]
        tree = constituency.build_tree(words)
        assert_valid_tree(tree, [word.text for word in words])
    assert align_trees([tree.to_bracketed()], [tuple(word.text for word in words)]) == [tree]


def test_align_treebank_tree():
    text = "( (SBARQ (WHNP (WP Who)) (SQ (-NONE- *T*) (VP (VBZ wears) (NN T-shirts))) (. ?)))"
    (tree,) = align_trees([text], tokenize_texts(["who wears t-shirts"]))
    assert tree.to_bracketed() == "(SBARQ (WP who) (VP (VBZ wears) (NN (NN t) (NN -) (NN shirts))))"
    errors = align_trees(["(S (W who) (V ran))", "(S (W who)", "(W who)"], [("who", "runs")] * 3)
    assert errors == [
        "the tree has 'ran' where the question has 'runs'",
        "the tree lacks a closing bracket",
        "the tree ends before the question's 'runs'",
    ]


def test_align_random_text():
    rng, lexemes = random.Random(0), ["(A", "(", ")", ")", "x", "y", "?", "-NONE-", "\ud800"]
    texts = [f"(S x {' '.join(rng.choices(lexemes, k=rng.randint(0, 6)))})" for _ in range(3000)]
    texts.append("(A " * 3000 + "x y" + ")" * 3000)
    trees = [t for t in align_trees(texts, [("x", "y")] * len(texts)) if not isinstance(t, str)]
    assert 10 < len(trees) < len(texts)
    for tree in trees:
        assert_valid_tree(tree, "xy")


@pytest.mark.slow
def test_parser_matches_complete_spacy_model():
    def annotate_words(model):
        words = ["Why", "did", "n't", "the", "geese", "seem", "happier", "in", "zzyzxq", "?"]
        return [
            (t.tag_, t.pos_, t.dep_, t.head.i, t.lemma_) for t in model(Doc(model.vocab, words))
        ]

    complete_model = spacy.load(assets.fetch_spacy_model(), exclude=["ner", "senter"])
    assert annotate_words(parser.load_spacy_model()) == annotate_words(complete_model)
