"""Rules of the layout that import-linter cannot check."""

import ast
from collections import Counter
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "probestack"
MODULES = {path.relative_to(SOURCE): path.read_text() for path in SOURCE.rglob("*.py")}


def test_no_package_holds_more_than_a_fifth_of_the_source():
    lines = Counter()
    for path, text in MODULES.items():
        lines[path.parts[0]] += text.count("\n")
    assert max(lines.values()) <= lines.total() / 5, lines.most_common(1)


def type_names(text):
    """Name the classes of a module, and its type aliases, which are in CamelCase too."""
    tree = ast.parse(text)
    yield from (node.name for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    for node in (node for node in tree.body if isinstance(node, ast.Assign)):
        name = getattr(node.targets[0], "id", "_")
        if name[0].isupper() and not name.isupper():
            yield name


def test_no_class_name_is_used_twice():
    counts = Counter(name for text in MODULES.values() for name in type_names(text))
    assert [name for name, count in counts.items() if count > 1] == []
