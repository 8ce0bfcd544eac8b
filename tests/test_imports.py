"""Tests that the import graph is acyclic and follows the order of `LAYERS`."""

import ast
import graphlib
import pathlib

ROOT = pathlib.Path(__file__).parent.parent
# A module may import only from layers whose index is at most its own layer's index.
LAYERS = [
    "mql_tf",
    *(
        f"mql_tf.{name}"
        for name in (
            *("config", "io", "runtime", "video", "pretrained", "text", "features", "data"),
            *("layers", "models", "metrics", "runs", "export", "serving", "web", "api"),
        )
    ),
    "tfrecords_builder.annotations",
    "tfrecords_builder.records",
    "tfrecords_builder",
    *(f"trainers.{name}" for name in ("job", "training", "distribute", "launch", "planning")),
    "trainers.prediction",
    "trainers",
    *(f"trainers.{name}" for name in ("reports", "comparison", "demo", "cli")),
]


def build_import_graph():
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): path
        for package in ("mql_tf", "tfrecords_builder", "trainers")
        for path in (ROOT / package).glob("**/*.py")
        if path.stem != "__init__"
    }
    graph = {module: set() for module in paths}
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                graph[module] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import"
                graph[module] |= {node.module, *(f"{node.module}.{a.name}" for a in node.names)}
    return {module: imported_names & paths.keys() for module, imported_names in graph.items()}


def get_layer_index(module):
    return LAYERS.index(max((n for n in LAYERS if f"{module}.".startswith(f"{n}.")), key=len))


def test_every_subpackage_has_a_layer():
    subpackages = {".".join(m.split(".")[:2]) for m in build_import_graph() if m.count(".") > 1}
    assert len(subpackages) > 20 and subpackages <= set(LAYERS)


def test_no_import_from_a_later_layer():
    edges = [
        (module, dependency)
        for module, dependencies in build_import_graph().items()
        for dependency in dependencies
    ]
    assert ("trainers.train", "mql_tf.runs.run") in edges
    assert [(a, b) for a, b in edges if get_layer_index(a) < get_layer_index(b)] == []


def test_no_import_cycle():
    graph = build_import_graph()
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)
