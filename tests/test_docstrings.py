"""Every public object is in the API reference, and has a complete docstring whose example runs."""

import doctest
import inspect
import re
from pathlib import Path

import pytest
from numpydoc.docscrape import NumpyDocString

import daskhoals as dh
from daskhoals.estimators.base import Recommender

API_REFERENCE = Path(__file__).parents[1] / "docs" / "api.md"


def find_exported_objects():
    modules = dh, dh.data, dh.evaluation, dh.meta
    values = [getattr(module, name) for module in modules for name in dir(module)]
    return sorted(set(filter(callable, values)), key=lambda value: value.__name__)


def find_documented_objects():
    objects = {}
    for value in [*find_exported_objects(), Recommender]:
        objects[value.__qualname__] = value
        if inspect.isclass(value):
            for name, method in inspect.getmembers(value, inspect.isfunction):
                if not name.startswith("_") and method.__module__.startswith("daskhoals"):
                    objects[method.__qualname__] = inspect.unwrap(method)
    return objects


DOCUMENTED_OBJECTS = find_documented_objects()


def test_api_reference_lists_every_exported_object():
    listed = set(re.findall(r"^   (?:\w+\.)*(\w+)$", API_REFERENCE.read_text(), re.MULTILINE))
    assert {value.__name__ for value in find_exported_objects()} <= listed


@pytest.mark.parametrize("name", DOCUMENTED_OBJECTS)
def test_docstring_documents_parameters_and_result(name):
    value = DOCUMENTED_OBJECTS[name]
    sections = NumpyDocString(inspect.getdoc(value) or "")
    assert any(sections["Summary"])
    if inspect.isclass(value) and not hasattr(value, "get_params"):
        return  # Users receive these objects from functions, and do not construct them.
    signature = inspect.signature(value)
    entries = sections["Parameters"] + sections["Other Parameters"]
    documented = {part.strip(" *\\") for entry in entries for part in entry.name.split(",")}
    assert documented == signature.parameters.keys() - {"self"}
    if inspect.isfunction(value) and signature.return_annotation not in (None, "None"):
        assert sections["Returns"] or sections["Yields"]


@pytest.mark.parametrize("name", DOCUMENTED_OBJECTS)
def test_docstring_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    docstring = inspect.getdoc(DOCUMENTED_OBJECTS[name]) or ""
    example = doctest.DocTestParser().get_doctest(docstring, {"dh": dh}, name, None, 0)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    results = doctest.DocTestRunner(optionflags=flags, verbose=False).run(example)
    assert results.attempted > 0
    assert results.failed == 0
