"""Unlabeled bracket F1 of `mql parse` against a treebank with one bracketed tree per line.

    python benchmarks/parse_accuracy.py --treebank questionbank.txt --lines even

The command takes raw text and tokenizes it, so brackets are compared as spans of alphanumeric
characters. Punctuation, single-word spans and the root span are excluded, and a span with several
labels counts once.
"""

import argparse
import pathlib
import subprocess
import sys

import nltk


def count_alphanumerics(word):
    return 0 if word in ("-LRB-", "-RRB-") else sum(character.isalnum() for character in word)


def get_bracket_spans(tree):
    spans = set()

    def visit_node(node, start):
        if isinstance(node, str):
            return start + count_alphanumerics(node), int(count_alphanumerics(node) > 0)
        stop, word_count = start, 0
        for child in node:
            stop, child_word_count = visit_node(child, stop)
            word_count += child_word_count
        if word_count > 1:
            spans.add((start, stop))
        return stop, word_count

    return spans - {(0, visit_node(tree, 0)[0])}


def get_sentence_text(tree):
    """Returns the detokenized text. QuestionBank encodes the apostrophe as `<`."""
    text = " ".join(tree.leaves()).replace("-LRB-", "(").replace("-RRB-", ")")
    return text.replace("<<", '"').replace("``", '"').replace("<", "'")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--treebank", type=pathlib.Path, required=True)
    parser.add_argument("--lines", choices=["odd", "even"], required=True)
    args = parser.parse_args()
    lines = args.treebank.read_text().splitlines()[(1 if args.lines == "even" else 0) :: 2]
    gold_trees = [nltk.Tree.fromstring(line) for line in lines]
    command = [sys.executable, "-m", "trainers.cli.parse"]
    text = "\n".join(map(get_sentence_text, gold_trees))
    output = subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True)
    predicted_spans = [
        get_bracket_spans(nltk.Tree.fromstring(line)) for line in output.stdout.splitlines()
    ]
    gold_spans = list(map(get_bracket_spans, gold_trees))
    match_count = sum(len(a & b) for a, b in zip(predicted_spans, gold_spans, strict=True))
    precision = match_count / sum(map(len, predicted_spans))
    recall = match_count / sum(map(len, gold_spans))
    f1 = 2 * precision * recall / (precision + recall)
    print(f"{len(gold_trees)} {args.lines} lines: P {precision:.1%}, R {recall:.1%}, F1 {f1:.1%}")


if __name__ == "__main__":
    main()
