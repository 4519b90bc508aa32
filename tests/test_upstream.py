"""The names that usp relies on in other libraries are there, and `upstream.py` lists those that usp's source has."""

import ast
import re
import runpy
from collections import defaultdict
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from unittest import mock

from manual import ROOT
from upstream import ATTRIBUTES, IN_CODE, NOT_UPSTREAM, OPTIONAL

from usp.hf import patch

PRIVATE = re.compile(r"(_[a-zA-Z]|ds_(id|shape)$)\w*")
PATCHED_INSTANCES = ("trainer", "vllm", "home")
TABLES_OF_PATCHES = ("_WRAPPED", "_STAND_INS", "SEAMS")


def hooks():
    with mock.patch.object(patch, "_pending", defaultdict(list)) as registry:
        for file in (*(ROOT / "usp/hf/hooks").glob("*.py"), ROOT / "usp/hf/trl_hooks.py"):
            runpy.run_path(file)
    return [(module, path) for module, found in registry.items() for path, _ in found]


def is_left_out(module):
    name = next((name for prefix, name in OPTIONAL.items() if f"{module}.".startswith(f"{prefix}.")), None)
    return name is not None and not any(distributions(name=name))


def names_in_code(module):
    """Without importing it. A module that is gone has none."""
    package, *parts = module.split(".")
    places = [Path(folder, *parts) for folder in find_spec(package).submodule_search_locations]
    files = [Path(f"{place}{end}") for place in places for end in (".py", "/__init__.py", "/__init__.pyi")]
    nodes = [node for file in files if file.exists() for node in ast.walk(ast.parse(file.read_bytes()))]
    fields = (getattr(node, field, None) for node in nodes for field in ("id", "attr", "name", "arg", "value"))
    return {name for name in fields if isinstance(name, str)}


def exists(name):
    try:
        resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def test_every_name_is_where_usp_expects_it():
    wanted = [f"{owner}.{name}" for owner, x in ATTRIBUTES.items() for name in x.split()]
    in_code = [(module, names.split()) for module, names in IN_CODE.items()]
    for module, path in hooks():
        if path.endswith(".apply"):  # of a kernel, whose module may need Triton
            in_code.append((module, [path.removesuffix(".apply")]))
        else:
            wanted.append(f"{module}:{path}")
    assert "accelerate.accelerator:Accelerator.prepare" in wanted
    moved = [name for name in wanted if not exists(name)]
    for module, names in in_code:
        moved += [] if is_left_out(module) else [f"{module}:{name}" for name in set(names) - names_in_code(module)]
    assert not moved, f"usp relies on {', '.join(moved)}"


def relied_on(node, own):
    """The private names in a node of usp's source that are not its `own`, and any that it replaces or requires."""
    match node:
        case ast.Attribute(ast.Name(owner), name, ast.Store()) if owner in PATCHED_INSTANCES:
            return [name]
        case ast.Attribute(ast.Name(owner), name) if name in own and owner not in PATCHED_INSTANCES:
            return []
        case ast.Attribute(attr=name) | ast.Constant(str(name)):
            return private(name)
        case ast.ImportFrom(module, names):
            return private(*module.split("."), *(each.name for each in names)) if not module.startswith("usp") else []
        case ast.Call(ast.Name("replaced" | "Overlay" | "require"), args, keywords):
            return [x.value for x in args if isinstance(x, ast.Constant)] + [x.arg for x in keywords if x.arg]
        case ast.Assign([ast.Name(table)], value) | ast.AnnAssign(ast.Name(table), _, value):
            entries = ast.walk(ast.Tuple(getattr(value, "keys", [value]))) if table in TABLES_OF_PATCHES else ()
            return [x.value.rpartition(".")[2] for x in entries if isinstance(x, ast.Constant)]
    return []


def private(*names):
    return [name for name in names if PRIVATE.fullmatch(name)]


def whole_names(node):
    """The nodes below, but for the pieces of f-strings and the ends of names that are searched for."""
    yield node
    if not (isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("endswith", "removesuffix")):
        for child in ast.iter_child_nodes(node):
            if not (isinstance(node, ast.JoinedStr) and isinstance(child, ast.Constant)):
                yield from whole_names(child)


def test_the_list_follows_the_source():
    sources = {path.relative_to(ROOT): path.read_text("utf-8") for path in (ROOT / "usp").rglob("*.py")}
    own = set(private(*re.findall(r"\bself\.(\w+)", "\n".join(sources.values()))))
    nodes = ((path, node) for path, source in sources.items() for node in whole_names(ast.parse(source)))
    found = {name: path for path, node in nodes for name in relied_on(node, own)}
    listed = {name for names in (*ATTRIBUTES.values(), *IN_CODE.values(), NOT_UPSTREAM) for name in names.split()}
    hooked = {name for _, path in hooks() for name in path.split(".")}
    unlisted = [f"{name} (in {path})" for name, path in found.items() if name not in listed | hooked]
    assert not unlisted, f"add to tests/upstream.py: {', '.join(unlisted)}"
    unused = listed - set(re.findall(r"\w+", "\n".join(sources.values())))
    assert not unused, f"remove from tests/upstream.py: {', '.join(unused)}"
