import re
import sys
import tomllib
from graphlib import TopologicalSorter
from importlib.metadata import packages_distributions

import grimp
import pytest

from tests.manual import ROOT


@pytest.fixture(scope="module")
def graph():
    """Imports inside functions, and those for type checkers, count too."""
    return grimp.build_graph("mlxrt", cache_dir=None, include_external_packages=True)


def test_no_files_import_each_other_in_a_circle(graph):
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports) > 300


def test_every_library_that_is_imported_is_declared(graph):
    def plain(requirement):
        return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    required = project["dependencies"] + extras["vision"] + extras["retrieval"] + extras["tables"]
    declared = {*map(plain, required), "pydantic-core"}  # which pydantic pins
    providers = packages_distributions()
    libraries = {name for name in graph.modules if not name.startswith("mlxrt")}
    libraries -= sys.stdlib_module_names
    assert "starlette" in libraries
    assert not [name for name in libraries if declared.isdisjoint(map(plain, providers[name]))]
    # Its internals are overridden.
    assert "<" in next(each for each in required if plain(each) == "uvicorn")
