"""What an install brings. `.ci/installed` makes real ones."""

import ast
import re
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.runs import grpo
from trunkline import TrunklineError, errors
from trunkline.cli.main import COMMANDS

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
HELP = """
import contextlib, sys
from trunkline.cli.main import COMMANDS, main
for command in COMMANDS:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
print(sorted({"torch", "transformers", "datasets", "peft", "pandas", "sympy"} & set(sys.modules)))
"""


def test_the_wheel_holds_every_file_and_the_licence(tmp_path):
    [path] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    wheel = zipfile.ZipFile(path)
    files = [path for path in (ROOT / "src").rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    assert {name for name in wheel.namelist() if ".dist-info/" not in name} == {
        path.relative_to(ROOT / "src").as_posix() for path in files
    }
    assert "trunkline/py.typed" in wheel.namelist()
    about = {name.rpartition("/")[2]: wheel.read(name).decode() for name in wheel.namelist() if ".dist-info/" in name}
    assert "License-Expression: Apache-2.0" in about["METADATA"] and "Version 2.0, January 2004" in about["LICENSE"]


def test_every_import_is_declared():
    extra = [line for name, lines in PROJECT["optional-dependencies"].items() if name != "dev" for line in lines]
    declared = {canonicalize_name(Requirement(line).name) for line in [*PROJECT["dependencies"], *extra]}
    imported = set()
    for node in (node for path in (ROOT / "src").rglob("*.py") for node in ast.walk(ast.parse(path.read_bytes()))):
        names = [one.name for one in node.names] if isinstance(node, ast.Import) else []
        imported |= {name.partition(".")[0] for name in ([node.module] if isinstance(node, ast.ImportFrom) else names)}
    providers = packages_distributions()
    for module in imported - sys.stdlib_module_names - {"trunkline", "vllm"}:  # docs/vllm.md says why it is no extra
        assert declared & set(map(canonicalize_name, providers[module])), module


def test_every_help_is_grouped_and_explained_and_needs_no_heavy_library():
    shown = subprocess.run([sys.executable, "-c", HELP], capture_output=True, text=True, check=True).stdout
    assert shown.splitlines()[-1] == "[]"
    pages = shown.split("usage: ")[1:]
    assert [page.split()[1] for page in pages] == list(COMMANDS)
    for page in pages:
        groups = re.split(r"^\S.*:$", page, flags=re.MULTILINE)[1:]
        assert max(len(re.findall(r"^  -", group, re.MULTILINE)) for group in groups) <= 30, page[:40]
        assert not re.findall(r"^  (--\S+(?: \S+)*)\n(?!      )", page, re.MULTILINE), "options with no explanation"


@pytest.mark.parametrize(
    ("extra", "options"),
    [
        ("bitsandbytes", {"optim": "adamw_8bit"}),
        ("bitsandbytes", {"model_init_kwargs": {"quantization_config": {"quant_method": "bitsandbytes"}}}),
        *((name, {"report_to": name}) for name in ("mlflow", "tensorboard", "trackio", "wandb")),
    ],
)
def test_a_missing_extra_is_named_with_its_install_command(extra, options, model_folder, monkeypatch):
    monkeypatch.setattr(errors, "find_spec", lambda name: None)
    with pytest.raises(TrunklineError, match=re.escape(f"pip install 'trunkline[{extra}]'")):
        grpo(model_folder, **options)
    assert extra in PROJECT["optional-dependencies"]
