"""Install the product as a user would, and use it from outside the checkout."""

import json
import os
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest
from playwright.sync_api import expect

from car_core.paths import APP_DIRECTORY
from tests.support import fault_injection
from tests.support.dashboard import find_free_port

ASCII_ONLY_ENVIRONMENT = {"LC_ALL": "C", "LANG": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
SCRIPTS_DIRECTORY = "Scripts" if os.name == "nt" else "bin"


def run_command(*command, cwd, **variables):
    process = subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True)
    assert process.returncode == 0, process.stderr.decode(errors="replace")
    return process.stdout.decode().strip()


@pytest.fixture(scope="module")
def uv():
    return os.environ.get("UV") or shutil.which("uv") or pytest.skip("needs uv on the PATH")


@pytest.fixture(scope="module")
def sources(uv, tmp_path_factory):
    if not (APP_DIRECTORY / ".git").exists():
        pytest.skip("needs a git checkout")
    directory = tmp_path_factory.mktemp("dist")
    run_command(uv, "build", "--quiet", "--out-dir", directory, APP_DIRECTORY, cwd=directory)
    return {"wheel": next(directory.glob("*.whl")), "git": f"git+{APP_DIRECTORY.as_uri()}"}


def find_interpreter(uv, version, directory):
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    path = os.pathsep.join([*map(str, pyenv.glob(f"versions/{version}*/bin")), os.environ["PATH"]])
    try:
        return run_command(uv, "python", "find", "--system", version, cwd=directory, PATH=path)
    except AssertionError:
        pytest.skip(f"needs Python {version} on the PATH")


def test_the_wheel_contains_only_the_package(sources):
    names = zipfile.ZipFile(sources["wheel"]).namelist()
    assert {name.partition("/")[0].partition("-")[0] for name in names} == {
        "car_core",
        "car_workbench",
    }
    assert "car_core/_app/.streamlit/config.toml" in names
    assert not [name for name in names if "__pycache__" in name or name.endswith(".sqlite")]


@pytest.mark.parametrize(("version", "order"), [("3.14", "git wheel"), ("3.15", "wheel git")])
def test_it_opens_with_its_samples_and_finds_a_cause(
    uv, sources, page, tmp_path, home, monkeypatch, version, order
):
    """Each Python gets both sources, and each source gets the dashboard once."""
    if version == "3.15" and not shutil.which("cargo"):
        pytest.skip("needs Rust, to build orjson for Python 3.15")
    environment = tmp_path / "environment"
    run_command(
        uv, "venv", "--python", find_interpreter(uv, version, tmp_path), environment, cwd=tmp_path
    )
    program = environment / SCRIPTS_DIRECTORY / "car-workbench"
    monkeypatch.chdir(tmp_path)
    for name, value in ASCII_ONLY_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("PYTHONPATH", raising=False)

    for source in order.split():
        options = "--python", environment, "--reinstall-package", "car-workbench"
        run_command(uv, "pip", "install", *options, sources[source], cwd=tmp_path)
        sample = next(environment.rglob("refund.jsonl"))
        home_variables = {"CAR_WORKBENCH_HOME": str(tmp_path / source)}
        result = json.loads(
            run_command(program, "attribute", sample, "--json", cwd=tmp_path, **home_variables)
        )
        assert (result["status"], result["step"]) == ("committed", 3)
    run_command(program, "report", sample, "-o", "report.html", cwd=tmp_path, **home_variables)
    assert result["sentence"] in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Step 3 committed" in run_command(
        program, "report", sample, cwd=tmp_path, **home_variables
    )

    url = f"http://127.0.0.1:{(port := find_free_port())}"
    with fault_injection.wait_for_dashboard(
        url, fault_injection.start_cli(home, "--port", port, "--no-browser", program=[program])
    ):
        page.goto(url)
        page.get_by_role("button", name="Find the cause").click()
        expect(page.get_by_text("Step 3 committed this run")).to_be_visible()
        expect(page.locator(".js-plotly-plot").first).to_be_visible()
        page.close()
