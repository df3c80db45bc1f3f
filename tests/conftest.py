"""Keeps TensorFlow and torch in different processes: together they can crash.

In a whole run, tests with "ddpg" in their id are left to one test, which starts
`pytest --tensorflow`.
"""

import sys
from importlib import import_module
from importlib.util import find_spec

import exercise
import helpers
import odd_envs  # noqa: F401 (registers the environments)
import pytest
import toy_envs  # noqa: F401 (registers the environments)

TORCH_FILES = ["test_reinforce.py", "test_ppo.py", "test_erl.py", "test_loops_torch.py", "extras"]


def pytest_addoption(parser):
    parser.addoption("--tensorflow", action="store_true", help="run only the DDPG tests")


def pytest_ignore_collect(collection_path, config):
    return (config.getoption("--tensorflow") and collection_path.name in TORCH_FILES) or None


def pytest_generate_tests(metafunc):
    """Run an equation's test on each form that has that equation."""
    if name := getattr(test := metafunc.function, "equation", None):
        script, forms = metafunc.module.__name__.removeprefix("test_"), []
        for kind, path in {"full": script, "short": f"minimal/{script}"}.items():
            source = (helpers.ROOT / f"{path}.py").read_text(encoding="utf-8")
            if test.only in (None, kind) and name in dict(exercise.equations(source)):
                forms.append(path.replace("/", "."))
        metafunc.parametrize("form", forms, indirect=True)


def pytest_collection_modifyitems(config, items):
    ours = [item for item in items if "ddpg" in item.nodeid]
    if not find_spec("tensorflow"):  # it has no wheels for the newest Python
        for item in items:
            if item in ours or "own_process" in item.nodeid:
                item.add_marker(pytest.mark.skip("TensorFlow is not installed"))
    elif config.getoption("--tensorflow"):
        items[:] = ours
    elif len(ours) < len(items) or "torch" in sys.modules:
        items[:] = [item for item in items if item not in ours]
        items.sort(key=lambda item: "own_process" not in item.nodeid)  # the longest goes first


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert not {"torch", "tensorflow"} <= set(sys.modules)


@pytest.fixture(params=[x for x in helpers.SCRIPTS + helpers.EXTRAS if x not in helpers.OWN_TASKS])
def script(request):
    return __import__(request.param)


@pytest.fixture(scope="module")
def form(request):
    return import_module(request.param)
