"""Dependency parses to constituency trees, in Penn Treebank style.

Each word is the head of nested phrases, built bottom-up. Its part-of-speech tag determines
which dependents attach at which level.
"""

import dataclasses
from collections.abc import Sequence

from mql_tf.text.parsing.trees import Tree, create_phrase

RULES = "dependencies to constituents, version 1"

_SUBJECTS = {"nsubj", "nsubjpass", "csubj", "csubjpass", "expl"}
_AUXILIARIES = {"aux", "auxpass"}
_NOUN_TAGS = ("NN", "PRP", "CD", "DT", "WP", "WDT", "$")
_WH_TAGS = {"WDT", "WP", "WP$", "WRB"}
_FLATTENED_RELATIONS = {"compound", "nmod"}


@dataclasses.dataclass(frozen=True)
class Word:
    text: str
    tag: str  # Penn Treebank part of speech.
    relation: str  # To its head, in spaCy's English labels.
    head: int  # The head's index; a root's head is itself.


@dataclasses.dataclass(frozen=True)
class _Dependent:
    """A dependent and its subtree."""

    word: Word
    tree: Tree

    @property
    def is_wh(self) -> bool:
        return any(leaf.label in _WH_TAGS for leaf in self.tree.get_leaves()[:2])


def build_tree(words: Sequence[Word]) -> Tree:
    """Builds the tree over all of the words, in order."""
    heads = _projectivize_heads(words)
    children: dict[int, list[int]] = {index: [] for index in range(-1, len(words))}
    for index, head in enumerate(heads):
        children[head].append(index)

    def build_subtree(index: int) -> Tree:
        word = words[index]
        left = [_Dependent(words[d], build_subtree(d)) for d in children[index] if d < index]
        right = [_Dependent(words[d], build_subtree(d)) for d in children[index] if d > index]
        leaf = Tree(word.tag, word=word.text)
        if _is_clause_head(word, left):
            return _build_clause(word, left, leaf, right)
        if word.tag.startswith(_NOUN_TAGS) or _has_relation(left, {"det"}):
            return _build_noun_phrase(left, leaf, right)
        return _build_modifier_phrase(word, left, leaf, right)

    return create_phrase("S", [build_subtree(root) for root in children[-1]])


def _projectivize_heads(words: Sequence[Word]) -> list[int]:
    """Returns head indices, -1 for roots, with crossing arcs lifted so phrases are contiguous."""
    heads = [-1 if word.head == index else word.head for index, word in enumerate(words)]
    # spaCy attaches "what" to the auxiliary in "what is he doing". It belongs to the verb's clause.
    heads = [heads[h] if h >= 0 and words[h].relation in _AUXILIARIES else h for h in heads]

    def is_descendant(index: int, ancestor: int) -> bool:
        while index not in (ancestor, -1):
            index = heads[index]
        return index == ancestor

    has_changed = True
    while has_changed:
        has_changed = False
        for index, head in enumerate(heads):
            inner_indices = range(min(index, head) + 1, max(index, head))
            if head >= 0 and not all(is_descendant(i, head) for i in inner_indices):
                heads[index], has_changed = heads[head], True
    return heads


def _get_trees(dependents: Sequence[_Dependent]) -> list[Tree]:
    return [child.tree for child in dependents]


def _has_relation(dependents: Sequence[_Dependent], relations: set[str]) -> bool:
    return _find_relation(dependents, relations) < len(dependents)


def _find_relation(dependents: Sequence[_Dependent], relations: set[str]) -> int:
    """Returns the index of the first dependent in one of `relations`, or `len(dependents)`."""
    indices = (i for i, child in enumerate(dependents) if child.word.relation in relations)
    return next(indices, len(dependents))


def _is_clause_head(word: Word, left: Sequence[_Dependent]) -> bool:
    if _has_relation(left, _SUBJECTS | _AUXILIARIES):
        return True
    return word.tag.startswith(("VB", "MD")) and word.relation not in ("amod", "compound")


def _build_clause(word: Word, left: list[_Dependent], verb: Tree, right: list[_Dependent]) -> Tree:
    """Builds (SBARQ wh-phrase (SQ auxiliary subject (VP auxiliary (VP verb complements))))"""
    conjunct_start = _find_relation(right, {"cc"})
    # As in "what [is the man's name]".
    is_inverted = word.relation == "ROOT" and _has_relation(right, _SUBJECTS)
    tree = create_phrase("SQ" if is_inverted else "VP", [verb, *_get_trees(right[:conjunct_start])])
    tree = create_phrase("VP", [tree, *_get_trees(right[conjunct_start:])])

    clause_start = 0  # Wh-phrases and conjunctions attach above the clause.
    for index, child in enumerate(left):
        relation = child.word.relation
        if relation == "mark" or (child.is_wh and relation not in _AUXILIARIES):
            clause_start = index + 1
            break
    subject_ends = [i + 1 for i, child in enumerate(left) if child.word.relation in _SUBJECTS]
    predicate_start = max([clause_start, *subject_ends])

    pending_trees: list[Tree] = []  # Adverbs attach to the enclosing phrase.
    for child in reversed(left[predicate_start:]):
        pending_trees.insert(0, child.tree)
        if child.word.relation in _AUXILIARIES:
            tree, pending_trees = create_phrase("VP", [*pending_trees, tree]), []
    has_question_order = clause_start > 0 or _has_relation(left[:1], _AUXILIARIES)
    is_question = word.relation == "ROOT" and has_question_order
    inner_label, outer_label = ("SQ", "SBARQ") if is_question else ("S", "SBAR")
    subject = _get_trees(left[clause_start:predicate_start])
    tree = create_phrase(inner_label, [*subject, *pending_trees, tree])
    return create_phrase(outer_label, [*_get_trees(left[:clause_start]), tree])


def _build_noun_phrase(left: list[_Dependent], noun: Tree, right: list[_Dependent]) -> Tree:
    """Builds (WHNP wh-word (NP (NP modifiers noun) attachments))"""
    wh_count = 1 if left and left[0].is_wh else 0
    base_trees: list[Tree] = []
    for child in left[wh_count:]:
        is_flat = child.word.relation in _FLATTENED_RELATIONS
        base_trees += child.tree.get_leaves() if is_flat else [child.tree]
    base_trees.append(noun)

    base_count = 0  # Possessive endings, numbers and conjoined bare nouns stay in the base phrase.
    for child in right:
        if child.word.relation not in ("case", "nummod", "cc", "conj") or child.tree.children:
            break
        base_count += 1
    if base_count and right[base_count - 1].word.relation == "cc":
        base_count -= 1
    tree = create_phrase("NP", [*base_trees, *_get_trees(right[:base_count])])
    tree = create_phrase("NP", [tree, *_get_trees(right[base_count:])])
    return create_phrase("WHNP", [*_get_trees(left[:wh_count]), tree])


def _build_modifier_phrase(
    word: Word, left: list[_Dependent], head: Tree, right: list[_Dependent]
) -> Tree:
    label = {"IN": "PP", "TO": "PP", "JJ": "ADJP", "RB": "ADVP"}.get(word.tag[:2], "X")
    if label != "PP" and left and left[0].is_wh:
        wh_phrase = create_phrase(f"WH{label}", [*_get_trees(left), head])
        return create_phrase(label, [wh_phrase, *_get_trees(right)])
    return create_phrase(label, [*_get_trees(left), head, *_get_trees(right)])
