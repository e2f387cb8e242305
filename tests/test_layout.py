"""The rules on what imports what, and on what an installed package holds."""

import ast
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from headrace.version import VERSION

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = ("headrace", "frontend", "scheduler", "worker", "kernels")


def sources(folder):
    """The folder's own files, without those behind the links in headrace/."""
    found = [path for path in (ROOT / folder).rglob("*.py") if path.resolve() == path]
    assert found, f"{folder} has no sources"
    return found


def imports(path):
    package = ["headrace", *path.parent.relative_to(ROOT).parts]
    package = package[1:] if package[1] == "headrace" else package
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


def test_the_public_api_and_the_scheduler_never_import_torch():
    modules = [
        ".".join(["headrace", *path.relative_to(ROOT).with_suffix("").parts])
        for path in sources("scheduler")
        if not path.name.startswith("__")
    ]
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


def test_the_kernels_folder_does_not_break_transformers():
    assert not (ROOT / "kernels" / "__init__.py").exists()
    code = "from transformers import AutoModelForCausalLM, LlamaForCausalLM as M; print(M.__name__)"
    assert python(code).strip() == "LlamaForCausalLM"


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
        for folder in FOLDERS
        for path in sources(folder)
    }
    assert {name for name in held if name.endswith(".py")} == expected
    assert "headrace/py.typed" in held
    console = {f"headrace/frontend/console/{path.name}" for path in ROOT.glob("frontend/console/*")}
    assert "headrace/frontend/console/index.html" in console and console <= held
    assert wheel.name.startswith(f"headrace-{VERSION}-")


def test_python_scripts_are_type_checked():
    checked = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["mypy"]["files"]
    assert ("scripts" in checked) == any((ROOT / "scripts").rglob("*.py"))


def test_the_docs_list_the_public_api():
    import headrace

    page = (ROOT / "docs" / "client.md").read_text()
    assert [name for name in headrace.__all__ if f"`{name}`" not in page] == []
