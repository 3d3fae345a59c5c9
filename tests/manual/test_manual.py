"""The code in the README, the manual and the examples, run on small files.

A page's blocks run in order, in one empty directory, with only `fc` defined. `<!-- not run: REASON -->` above a block
exempts it, and its commands are then only checked against the parser.
"""

import doctest
import inspect
import re
import runpy
import shlex
import sys
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import pytest
import typer
import xarray as xr
from markdown_it import MarkdownIt
from support.docs_files import write_referenced_files

import fieldcast as fc
from fieldcast.cli.main import app, main
from fieldcast.cli.options import _split_arguments
from fieldcast.data.datasets.simulated import simulate_temperature
from fieldcast.training import config

ROOT = Path(__file__).parents[2]
PAGES = {str(path.relative_to(ROOT)): path.read_text("utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
WORKFLOW_CAPS = {"tune": {"trials": 2}, "moving_mnist": {"clips": 6, "size": 32}}
MODEL_CAPS = {
    "auto": {"candidates": ["linear", "persistence"]},
    "diffusion": {"sampling_steps": 1, "draws": 2},
    "flow-matching": {"sampling_steps": 1, "draws": 2},
    "esn": {"reservoirs": 2, "reservoir_layers": 1, "modes": 4, "input_scale": 0.5, "spectral_radius": 0.3, "leak": 1},
    "gradient-boosting": {"samples": 200, "trees": 3},
    "own-regressor": {"samples": 100},
}
NEEDS_CALIBRATION = re.compile("quantiles|members|crps|coverage|examples/")


class CodeBlock(NamedTuple):
    language: str
    code: str
    line: int
    should_run: bool


def parse_blocks(text):
    tokens = MarkdownIt().parse(text)
    return [
        CodeBlock(token.info, token.content, token.map[0] + 1, not before.content.startswith("<!-- not run: "))
        for before, token in pairwise(tokens)
        if token.type == "fence"
    ]


def parse_commands(code):
    return list(filter(None, (shlex.split(line, comments=True) for line in code.replace("\\\n", " ").splitlines())))


@pytest.fixture
def sandbox(monkeypatch, tmp_path):
    """Change to an empty directory, and cap the cost of every fit. Invalid options still fail, as none are removed.

    Return the dict of defaults added to every fit, for a test to extend.
    """
    parse_parts, defaults = config._parse_parts, {}

    def parse_parts_with_caps(spec, options):
        return parse_parts(spec, {**defaults, **MODEL_CAPS.get(spec.name, {}), **options, "max_steps": 2})

    monkeypatch.setattr(config, "_parse_parts", parse_parts_with_caps)
    for name, caps in WORKFLOW_CAPS.items():
        function = getattr(fc, name)
        monkeypatch.setattr(sys.modules[function.__module__], function.__name__, with_option_caps(function, caps))
    monkeypatch.setattr("fieldcast.api.demo.simulate_temperature", make_small_simulation)
    monkeypatch.setattr("matplotlib.figure.Figure.draw", lambda *_: None)  # figures are built, but saved blank
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.chdir(tmp_path)
    return defaults


def make_small_simulation():
    return simulate_temperature(days=10, shape=(8, 12))


def with_option_caps(function, caps):
    return lambda *arguments, **options: function(*arguments, **options | caps)


def run_command(argv):
    if argv[0] == "python" and argv[1].startswith("examples/"):
        sys.argv = argv[1:]
        return runpy.run_path(ROOT / argv[1], run_name="__main__")
    assert argv[0] == "fieldcast", f"mark the block of `{shlex.join(argv)}` with <!-- not run: REASON -->"
    sys.argv = argv
    with pytest.raises(SystemExit) as exit_info:
        main()
    assert not exit_info.value.code, shlex.join(argv)
    for option, path in pairwise(argv):
        assert option not in ("-o", "--report", "--gif", "--plot") or Path(path).exists()


def check_command(argv):
    """Check a command against the parser. Options that the parser passes through must be valid for the model."""
    name, *arguments = argv[argv.index("fieldcast") + 1 :]
    params = typer.main.get_command(app).commands[name].make_context(name, arguments).params
    if "data" in params and "config" in params:
        model = params["model"] if isinstance(params.get("model"), str) else "mslkstnet"  # for any network's options
        config.resolve_config(model, _split_arguments(list(params["data"]))[1])


def run_page(page, text):
    namespace = {"fc": fc}
    for block in parse_blocks(text):
        if block.language == "toml" and (filename_match := re.match(r"# (\S+\.toml)\n", block.code)):
            Path(filename_match[1]).write_text(block.code)
        elif block.language == "python":
            program = compile("\n" * block.line + block.code, ROOT / page, "exec")
            if block.should_run:
                write_referenced_files(block.code)
                exec(program, namespace)
        elif block.language == "sh":
            for argv in parse_commands(block.code):
                if block.should_run:
                    write_referenced_files(" ".join(argv))
                    run_command(argv)
                elif "fieldcast" in argv and argv[0] in ("fieldcast", "torchrun"):
                    check_command(argv)


@pytest.mark.parametrize("page", sorted(page for page, text in PAGES.items() if re.search("```(python|sh)", text)))
def test_documentation_page_code_runs(page, sandbox):
    if not any(NEEDS_CALIBRATION.search(block.code) for block in parse_blocks(PAGES[page])):
        sandbox["calibration"] = False  # calibration dominates the time of a small fit
    run_page(page, PAGES[page])


def list_docstring_examples():
    """Return the example code of each public function, except that of `reproduce`, which takes minutes."""
    functions = [getattr(fc, name) for name in fc.__all__ if name != "reproduce"]
    functions += [getattr(fc.plot, name) for name in fc.plot.__all__]
    functions += [fc.Model.predict, fc.Model.save, fc.Model.stages, fc.Model.summary]
    parser = doctest.DocTestParser()
    return {
        function.__qualname__: "".join(example.source for example in parser.get_examples(inspect.getdoc(function)))
        for function in filter(inspect.isfunction, functions)
    }


DOCSTRING_EXAMPLES = list_docstring_examples()


@pytest.mark.parametrize("name", DOCSTRING_EXAMPLES)
def test_docstring_example_runs(name, sandbox):
    code = DOCSTRING_EXAMPLES[name]
    if not (NEEDS_CALIBRATION.search(code) or name == "calibration"):
        sandbox["calibration"] = False
    write_referenced_files(code)
    exec(code, {"fc": fc})


@pytest.mark.usefixtures("sandbox")
@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("```python\nfc.fit('era5.nc', 'linear', horizn=3)\n```", "horizn"),
        ("```sh\nfieldcast inspect absent.nc\n```", "absent.nc"),
        ("```sh\npip install .\n```", "mark the block"),
        ("<!-- not run: slow -->\n\n```sh\ntorchrun -m fieldcast fit a.nc -o m --model var --lag 3\n```", "lag"),
        ("<!-- not run: slow -->\n\n```sh\nfieldcast demo --folder here\n```", "--folder"),
    ],
)
def test_run_page_detects_errors(code, message):
    with pytest.raises(Exception, match=message):
        run_page("page.md", f"# A page\n\n{code}")


def test_every_code_block_has_a_known_language():
    known = re.compile(r"python|sh|text|toml|json|\{[\w-]+\}.*")
    page_blocks = [(page, block) for page, text in PAGES.items() for block in parse_blocks(text)]
    assert [(page, block.line) for page, block in page_blocks if not known.fullmatch(block.language)] == []


def test_readme_links_to_every_page_and_has_no_broken_links():
    """Sphinx checks the links within the manual."""
    links = re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", PAGES["README.md"])
    for path, anchor in links:
        headings = re.findall(r"^#+ (.*)", PAGES.get(path, ""), re.MULTILINE)
        assert (ROOT / path).exists()
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
        ]
    generated_pages = {"docs/api.md", "docs/commands.md", "docs/options.md"}  # these are readable only once built
    assert PAGES.keys() - dict(links).keys() == {"README.md", "docs/index.md", *generated_pages}


def test_api_reference_lists_every_public_name():
    listed = re.findall(r"\.\. auto\w+:: (?:fieldcast\.)?(\w+)", PAGES["docs/api.md"])
    assert set(fc.__all__) - set(listed) == {"__version__"}


@pytest.mark.usefixtures("sandbox")
class TestExamplesOnRealFiles:
    """The examples also run on generated files, as blocks of docs/quickstart.md."""

    def run_example(self, name, *paths):
        return run_command(["python", f"examples/{name}.py", *map(str, paths)])

    def test_era5_example_beats_persistence(self, real_data):
        fc.read(real_data / "grids/era5-2mt-2019-03-uk.grib").thin(latitude=4, longitude=4).to_netcdf("era5.nc")
        rmse = self.run_example("era5_temperature", "era5.nc")["result"].scores.overall["rmse"]
        assert rmse["t2m", "auto"] < 0.7 * rmse["t2m", "persistence"]
        assert xr.load_dataset("era5-forecast.nc")["t2m_quantile"].shape == (4, 12, 9, 13)

    def test_stations_example_beats_baselines(self, real_data):
        directory = real_data / "stations/irish_wind"
        rmse = self.run_example("stations", directory / "values.csv", directory / "stations.csv")["ranking"]["rmse"][
            "value"
        ]
        assert rmse["gstarima"] < rmse["climatology"] < rmse["persistence"]

    def test_radar_example_beats_persistence(self, real_data):
        middle = slice(64, 192)
        fc.read(real_data / "grids/radar_knmi_20100826.nc").isel(y=middle, x=middle).to_netcdf("radar.nc")
        rmse = self.run_example("radar", "radar.nc")["scores"]["rmse"]["precip"]
        assert rmse["optical-flow"] < 0.8 * rmse["persistence"]
