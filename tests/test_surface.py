"""The public calls are typed and documented, and the tree has one name for each thing."""

import ast
import inspect
import re
from collections import defaultdict
from graphlib import TopologicalSorter

import pytest

import symlmg as sl

from .helpers import ROOT

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text(encoding="utf-8"))
    for path in sorted(ROOT.glob("symlmg/**/*.py"))
    if path.stem != "__init__"
}
CALLS = [
    name
    for name in sl.__all__
    if callable(call := getattr(sl, name)) and not (isinstance(call, type) and issubclass(call, Exception))
]


@pytest.mark.parametrize("name", CALLS)
def test_public_calls_are_typed_and_documented(name):
    call = getattr(sl, name)
    signature, text = inspect.signature(call), inspect.getdoc(call)
    annotations = {key: part.annotation for key, part in signature.parameters.items()}
    if not isinstance(call, type):
        annotations["return"] = signature.return_annotation
    assert [key for key, kind in annotations.items() if str(kind) in ("Any", "typing.Any", str(signature.empty))] == []
    assert [key for key in signature.parameters if not re.search(rf"\b{key}\b", text)] == []
    assert ">>>" in text


def test_no_two_modules_or_classes_share_a_name():
    places = defaultdict(list)
    for module, tree in MODULES.items():
        places[module.rpartition(".")[2] + ".py"].append(module)
        for node in tree.body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                places[node.name].append(module)
    assert {name: found for name, found in places.items() if len(found) > 1} == {}


def _imported(module, node):
    """Also within functions, but not for types alone."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    if isinstance(node, ast.ImportFrom):
        source = ".".join([*module.split(".")[: -node.level or 0], *filter(None, [node.module])])
        yield from (name for name in [source, *(f"{source}.{alias.name}" for alias in node.names)] if name in MODULES)
    for child in ast.iter_child_nodes(node):
        yield from _imported(module, child)


def test_imports_make_no_circle():
    graph = {module: set(_imported(module, tree)) for module, tree in MODULES.items()}
    assert len(list(TopologicalSorter(graph).static_order())) == len(MODULES)
