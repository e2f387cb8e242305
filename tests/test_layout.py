"""The rules on what imports what, and on what an installed package holds."""

import ast
import graphlib
import re
import shutil
import subprocess
import sys
import zipfile
from collections import Counter

import pytest

from headrace.version import VERSION
from tests.support.paths import ROOT

FOLDERS = ("headrace", "frontend", "scheduler", "worker", "kernels")


def sources(folder):
    """The folder's own files, without those behind the links in headrace/."""
    found = [path for path in (ROOT / folder).rglob("*.py") if path.resolve() == path]
    assert found, f"{folder} has no sources"
    return found


def every_source():
    return [path for folder in FOLDERS for path in sources(folder)]


def package_of(path):
    return ".".join(["headrace", *path.parent.relative_to(ROOT).parts]).replace(".headrace", "", 1)


def module_of(path):
    return package_of(path) if path.stem == "__init__" else f"{package_of(path)}.{path.stem}"


def imports(path):
    """Every name that the file imports, inside functions and for type checking too."""
    package = package_of(path).split(".")
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else []
            module = ".".join([*base, *filter(None, [node.module])])
            yield from (f"{module}.{alias.name}" for alias in node.names)


def python(code):
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("folder", FOLDERS)
def test_folders_import_only_what_is_shared(folder):
    allowed = {folder, "kernels"} if folder == "worker" else {folder}
    others = "|".join(set(FOLDERS[1:]) - allowed)
    forbidden = re.compile(rf"(headrace\.({others})|{'|'.join(FOLDERS[1:])})(\.|$)")
    found = [(path, name) for path in sources(folder) for name in imports(path)]
    assert [(path, name) for path, name in found if forbidden.match(name)] == []


def test_no_modules_import_each_other_in_a_cycle():
    paths = {module_of(path): path for path in every_source()}
    graph = {
        module: {name if name in paths else name.rpartition(".")[0] for name in imports(path)}
        for module, path in paths.items()
    }
    order = list(graphlib.TopologicalSorter(graph).static_order())  # A cycle raises, and is named.
    assert order.index("headrace.kernels.interface") < order.index("headrace.worker.runner")


def test_no_folder_has_more_than_14_source_files():
    counts = Counter(path.parent for path in every_source())
    assert {folder: count for folder, count in counts.items() if count > 14} == {}


def test_every_package_and_module_says_what_it_is_for():
    folders = {path.parent for path in every_source()} - {ROOT / "kernels"}
    paths = {*every_source(), *(folder / "__init__.py" for folder in folders)}
    assert [path for path in paths if not ast.get_docstring(ast.parse(path.read_text()))] == []


def test_the_tests_mirror_the_source():
    tests = ROOT / "tests"
    folders = {path.parent.relative_to(tests) for path in tests.glob("*/**/test_*.py")}
    assert {str(folder) for folder in folders if not (ROOT / folder).is_dir()} == {"e2e", "gpu"}


def test_the_public_api_and_the_scheduler_never_import_torch():
    modules = [module_of(path) for path in sources("scheduler") if not path.name.startswith("__")]
    code = f"from headrace import *; import sys, headrace.cli, {', '.join(modules)}"
    loaded = set(python(f"{code}; print(*sys.modules)").split())
    assert loaded & {"torch", "triton", "transformers", "huggingface_hub", "pydantic"} == set()
    lazy = [name for path in sources("scheduler") for name in imports(path)]
    assert [name for name in lazy if name.split(".")[0] in ("torch", "transformers")] == []


def test_importing_the_package_stays_light():
    loaded = set(python("import sys, headrace; print(*sys.modules)").split())
    assert loaded & {"asyncio", "numpy", "tqdm", "typer"} == set()


def test_a_command_pays_for_its_imports_only_when_it_runs():
    loaded = set(python("import sys, headrace.cli; print(*sys.modules)").split())
    assert loaded & {"aiohttp", "asyncio", "prometheus_client", "readline", "tqdm"} == set()


@pytest.mark.parametrize("folder", FOLDERS)
def test_nothing_is_pickled(folder):
    pattern = re.compile(r"\b(c|cloud)?pickle\b|(send|recv)_pyobj|\btorch\.load\b")
    assert [path for path in sources(folder) if pattern.search(path.read_text())] == []


@pytest.mark.slow
def test_the_kernels_folder_does_not_break_transformers():
    assert not (ROOT / "kernels" / "__init__.py").exists()
    code = "from transformers import AutoModelForCausalLM, LlamaForCausalLM as M; print(M.__name__)"
    assert python(code).strip() == "LlamaForCausalLM"


@pytest.mark.slow
def test_a_wheel_holds_every_source_file(tmp_path):
    checkout = tmp_path / "checkout"
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, checkout / folder, symlinks=True)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, checkout)
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path]
    done = subprocess.run(command, cwd=checkout, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    expected = {
        "headrace/" + str(path.relative_to(ROOT)).removeprefix("headrace/")
        for path in every_source()
    }
    assert {name for name in held if name.endswith(".py")} == expected
    assert "headrace/py.typed" in held
    console = {
        f"headrace/{path.relative_to(ROOT)}" for path in ROOT.glob("frontend/console/**/*.*")
    }
    assert "headrace/frontend/console/vendor/LICENSE.txt" in console and console <= held
    assert wheel.name.startswith(f"headrace-{VERSION}-")


def test_the_client_package_exports_the_blocking_client():
    import headrace
    from headrace.client import Client, Stream

    assert (Client, Stream) == (headrace.Client, headrace.Stream)


def test_the_docs_list_the_public_api():
    import headrace

    page = (ROOT / "docs" / "client.md").read_text()
    assert [name for name in headrace.__all__ if f"`{name}`" not in page] == []
