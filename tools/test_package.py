"""Tests of installation from the wheel and from a git URL, in a new environment. `make package` runs them.

All dependencies are installed except torch and its CUDA libraries, which take gigabytes and are symlinked from this
environment.
"""

import json
import os
import re
import subprocess
import sys
import tarfile
import tomllib
import venv
import zipfile
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import h5py
import numpy as np
import pytest
import rioxarray  # noqa: F401 (its accessor)
from support.fields import fit_quickly, make_temperature

import fieldcast as fc

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
EXTRAS = sorted(PROJECT["optional-dependencies"].keys() - {"all", "docs", "dev"})
SYMLINKED_PACKAGES = re.compile(r"torch$|triton$|nvidia[-_]|cuda[-_]")

SHORT_WINDOW = "--history 4 --horizon 2"
CLUSTER_SCRIPT = """
import fieldcast as fc
model = fc.load("linear.fieldcast")
try:
    from distributed import Client
except ImportError:
    fc.evaluate(model, "data.nc", scheduler=object())
with Client(processes=False, n_workers=1, dashboard_address=None) as client:
    fc.evaluate(model, "data.nc", scheduler=client).to_csv("scores.csv")
"""
EXTRA_COMMANDS = {
    "geotiff": ("fieldcast forecast rasters --model persistence --history 2 --horizon 2 -o out.tif", "out.tif"),
    "video": (f"fieldcast fit video.mp4 --model persistence {SHORT_WINDOW} -o video.fieldcast", "video.fieldcast"),
    "hdf5": (f"fieldcast fit array.h5 --model persistence {SHORT_WINDOW} -o array.fieldcast", "array.fieldcast"),
    "excel": (f"fieldcast fit table.xlsx --model persistence {SHORT_WINDOW} -o table.fieldcast", "table.fieldcast"),
    "sklearn": (
        f"fieldcast fit data.nc --model random-forest --trees 2 {SHORT_WINDOW} -o rf.fieldcast",
        "rf.fieldcast",
    ),
    "tune": (f"fieldcast tune data.nc --model var --trials 2 {SHORT_WINDOW} -o best.toml", "best.toml"),
    "cluster": ("python cluster.py", "scores.csv"),
    "onnx": ("fieldcast export linear.fieldcast -o linear.onnx", "linear.onnx"),
}
"""For each extra, a command that requires it and the file that the command writes."""


@dataclass(frozen=True)
class UserEnvironment:
    """A working directory with its own virtual environment."""

    directory: Path

    @property
    def python(self) -> Path:
        return self.directory / "env/bin/python"

    def run(self, command: str, expect_failure: bool = False) -> str:
        """Run the shell `command` in the environment, and return its standard output and standard error."""
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        environment |= {"PATH": f"{self.python.parent}{os.pathsep}{os.environ['PATH']}", "PIP_COMPILE": "0"}
        process = subprocess.run(
            command, shell=True, cwd=self.directory, env=environment, capture_output=True, text=True
        )
        assert bool(process.returncode) == expect_failure, process.stdout + process.stderr
        return process.stdout + process.stderr

    def list_packages(self) -> set[str]:
        return {
            package["name"] for package in json.loads(self.run("pip list --format json --disable-pip-version-check"))
        }


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """Build the sdist, and the wheel from the sdist."""
    directory = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--outdir", directory, ROOT], check=True)
    return directory


@pytest.fixture(scope="module")
def wheel(dist):
    (path,) = dist.glob("*.whl")
    return path


@pytest.fixture(scope="module")
def user_environment(wheel):
    """Install the wheel outside pytest's temporary directory, which would retain a gigabyte per recent run."""
    with TemporaryDirectory(prefix="fieldcast-user-") as directory:
        user = UserEnvironment(Path(directory))
        venv.create(user.directory / "env", with_pip=True, symlinks=True)
        link_torch(next(user.directory.glob("env/lib/*/site-packages")))
        user.run(f"pip install '{wheel}'")
        write_inputs(user.directory)
        yield user


def link_torch(site_packages):
    linked = [distribution for distribution in metadata.distributions() if SYMLINKED_PACKAGES.match(distribution.name)]
    top_level_paths = {
        Path(distribution.locate_file(file.parts[0])) for distribution in linked for file in distribution.files
    }
    for path in top_level_paths:
        if path.name not in ("..", "__pycache__"):
            (site_packages / path.name).symlink_to(path)


def write_inputs(directory):
    data = make_temperature(200)
    field = data["t2m"]
    data.to_netcdf(directory / "data.nc")
    fit_quickly(data.head(time=150), "linear").save(directory / "linear.fieldcast")
    (directory / "cluster.py").write_text(CLUSTER_SCRIPT)
    field[:, 0].to_pandas().set_axis(list("abcde"), axis=1).to_excel(directory / "table.xlsx")
    (directory / "rasters").mkdir()
    for day, frame in enumerate(field[:31].rename(lat="y", lon="x").rio.write_crs(4326), 1):
        frame.drop_vars("time").rio.to_raster(directory / f"rasters/t2m_202001{day:02}.tif")
    with h5py.File(directory / "array.h5", "w") as file:
        file["t2m"] = field.values
    with av.open(directory / "video.mp4", "w") as file:
        stream = file.add_stream("mpeg4", rate=25, width=16, height=16)
        for step in range(30):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((16, 16, 3), 8 * step, "uint8"))))
        file.mux(stream.encode())


def list_checkout_files():
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.split("\0")
    return {name for name in names if (ROOT / name).is_file()}


def test_sdist_contains_checkout_files(dist):
    with tarfile.open(next(dist.glob("*.tar.gz"))) as archive:
        assert {name.partition("/")[2] for name in archive.getnames()} == list_checkout_files() | {"PKG-INFO"}


def test_wheel_contains_source_and_licenses(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    source = {name.removeprefix("src/") for name in list_checkout_files() if name.startswith("src/")}
    assert {name for name in names if ".dist-info/" not in name} == source
    assert {Path(name).name for name in names if ".dist-info/licenses/" in name} == {"LICENSE", "coastlines.LICENSE"}


def test_citation_matches_version():
    assert f"\nversion: {fc.__version__}\n" in (ROOT / "CITATION.cff").read_text("utf-8")


def test_all_extra_includes_every_extra():
    (requirement,) = PROJECT["optional-dependencies"]["all"]
    assert sorted(requirement.removeprefix("fieldcast[").removesuffix("]").split(",")) == EXTRAS


def check_demo(user, directory):
    user.run(f"fieldcast demo --time-budget 5 -o {directory}")
    assert {path.suffix for path in (user.directory / directory).iterdir()} == {".nc", ".png", ".html"}


def test_demo_runs_from_wheel(user_environment):
    check_demo(user_environment, "from-wheel")


def test_type_checker_resolves_lazy_exports(user_environment):
    names = [name for name in fc.__all__ if name != "plot"]
    lines = [f"reveal_type(fc.{name})" for name in (*names, "plot.maps", 'fit("a.nc").predict("a.nc")')]
    (user_environment.directory / "script.py").write_text("\n".join(["import fieldcast as fc", *lines, "fc.forcast"]))
    (user_environment.directory / "mypy.ini").write_text(
        "[mypy]\n[mypy-torch.*]\nfollow_imports = skip\n"
    )  # most of its time
    output = user_environment.run(
        f"'{sys.executable}' -m mypy --python-executable '{user_environment.python}' script.py", expect_failure=True
    )
    revealed = re.findall(r'Revealed type is "(.*)"', output)
    assert len(revealed) == len(lines)
    assert "Any" not in revealed
    assert revealed[-1] == "xarray.core.dataset.Dataset"
    assert 'has no attribute "forcast"' in output


@pytest.mark.parametrize("extra", EXTRAS)
def test_missing_extra_hint_installs_working_extra(user_environment, wheel, extra):
    (command, output), before = EXTRA_COMMANDS[extra], user_environment.list_packages()
    error_output = user_environment.run(command, expect_failure=True)
    assert f"extra `{extra}`" in error_output
    try:
        user_environment.run(error_output.rpartition("Run: ")[2].strip())
        user_environment.run(f"pip install --no-index '{wheel}[{extra}]'")  # fails if the hint omitted a dependency
        user_environment.run(command)
    finally:
        if added := user_environment.list_packages() - before:
            user_environment.run(f"pip uninstall --yes {' '.join(added)}")
    assert (user_environment.directory / output).stat().st_size


def test_demo_runs_from_git_url(user_environment):
    """Install the last commit, not the working tree."""
    user_environment.run(f"pip uninstall --yes fieldcast && pip install 'git+{ROOT.as_uri()}'")
    check_demo(user_environment, "from-git")
