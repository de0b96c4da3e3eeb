"""The shape of the source, as docs/architecture.md gives it."""

import ast
import graphlib

from harness import ROOT

LAYERS = "cli api sweep report launch inference engine store runner tasks optim models data config".split()


def imports():
    """For each module, those of ours that it imports, at any depth."""
    paths = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.glob("trainer/**/*.py")}
    found = {}
    for module, path in paths.items():
        nodes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        names = {name for node in nodes for name in (node.module, *(f"{node.module}.{n.name}" for n in node.names))}
        found[module] = names & paths.keys()
    return found


def test_imports_point_down_and_form_no_cycle():
    def depth(module):
        layer = module.split(".")[1].replace("__main__", "cli")
        return LAYERS.index(layer) if layer in LAYERS else len(LAYERS)

    graph = imports()
    assert [(module, other) for module in graph for other in graph[module] if depth(other) < depth(module)] == []
    graphlib.TopologicalSorter(graph).prepare()
