import inspect
import json
import pickle
import re
from contextlib import chdir

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file
from support.fields import fit_quickly, make_temperature
from support.store_models import STORED_CASES, STORED_DIRECTORY, make_station_dataset

import fieldcast as fc
from fieldcast.forecasters.registry import get_model_spec
from fieldcast.serialization import model_file
from fieldcast.serialization.migrations import migrate_tree


@pytest.fixture
def model_path(tmp_path):
    fit_quickly(make_temperature(), "linear").save(tmp_path / "model.fieldcast")
    return tmp_path / "model.fieldcast"


def rewrite_header(path, change):
    """Apply `change` to the header of the file at `path`, and update its checksum."""
    with safe_open(path, "numpy") as file:
        header, arrays = file.metadata(), {name: file.get_tensor(name).copy() for name in file.keys()}  # noqa: SIM118
    header = change(header)
    save_file(arrays, path, header | {"sha256": model_file._compute_checksum(header["tree"], arrays)})


CORRUPTIONS = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[:-10],
    "a weight changed": lambda content: content[:-200] + bytes([content[-200] ^ 1]) + content[-199:],
    "a setting changed": lambda content: content.replace(b'horizon\\": 3', b'horizon\\": 4'),
    "a pickle": lambda content: pickle.dumps({"a": 1}),
}


@pytest.mark.parametrize("case", CORRUPTIONS)
def test_load_rejects_corrupt_file(model_path, case):
    model_path.write_bytes(CORRUPTIONS[case](model_path.read_bytes()))
    with pytest.raises(fc.FieldcastError, match="damaged"):
        fc.load(model_path)


def test_load_rejects_foreign_safetensors(model_path):
    save_file({"weight": np.ones(3)}, model_path)
    with pytest.raises(fc.FieldcastError, match="not a fieldcast model"):
        fc.load(model_path)


def test_load_rejects_checkpoint_state(model_path):
    model_file.write({"state": {}}, model_path)
    with pytest.raises(fc.FieldcastError, match="not a model"):
        fc.load(model_path)


def test_load_rejects_newer_format(model_path):
    rewrite_header(model_path, lambda header: header | {"format": "99", "fieldcast": "9.0"})
    with pytest.raises(fc.FieldcastError, match=r"(?s)fieldcast 9.0, and has format 99.*Upgrade"):
        fc.load(model_path)


UNSUPPORTED_EDITS = {
    "the kind builtins:dict": ('"kind": "linear"', '"kind": "builtins:dict"'),
    "the field damping of linear": ('"distances":', '"damping": 1, "distances":'),
    "the field damping of linear-settings": ('"neighbours":', '"damping": 1, "neighbours":'),
    # This field exists, but is never saved.
    "the field input_paths of model": ('"read_options":', '"input_paths": null, "read_options":'),
    "the model later": ('"name": "linear"', '"name": "later"'),
    "the tag tensor": ('{"array":', '{"tensor":'),
}


@pytest.mark.parametrize("unknown", UNSUPPORTED_EDITS)
def test_load_rejects_unknown_kinds_fields_and_tags(model_path, unknown):
    rewrite_header(model_path, lambda header: header | {"tree": header["tree"].replace(*UNSUPPORTED_EDITS[unknown])})
    with pytest.raises(fc.FieldcastError, match=f"(?s)has {unknown}, .*Upgrade"):
        fc.load(model_path)


@pytest.mark.parametrize(
    "value",
    [
        np.array([["2020-01-31T06", "NaT"]], "datetime64[ns]"),
        np.datetime64("1850-01-01"),
        np.array([6, 12], "timedelta64[h]"),
        np.array(["007", "Århus"]),
        np.array([1, 2], "uint8"),
        np.float32(0.1),
        (float("-inf"), float("nan"), 0.1, None, "inf"),
        {"array": "0", "kind": "linear"},
    ],
    ids=repr,
)
def test_values_round_trip(tmp_path, value):
    model_file.write(value, tmp_path / "value")
    assert repr(model_file.read(tmp_path / "value")) == repr(value)


def test_bytes_coordinate_loads_as_text(tmp_path):
    data = make_station_dataset()
    fit_quickly(data.assign_coords(town=data["station"].str.encode("utf-8")), "persistence").save(tmp_path / "model")
    assert fc.load(tmp_path / "model").predict(data)["town"].values[1] == "Århus"


def test_failed_save_preserves_existing_file(model_path, monkeypatch):
    model, before = fc.load(model_path), model_path.read_bytes()

    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(fc.FieldcastError, match="No space left"):
        model.save(model_path)
    assert model_path.read_bytes() == before
    assert list(model_path.parent.iterdir()) == [model_path]


def test_attributes_of_any_type_round_trip(tmp_path):
    data = make_temperature()
    data["t2m"].attrs |= {"kind": "linear", "levels": np.array([1, 2], "int16"), "tags": ["a", "b"], "on": True}
    data["t2m"].attrs |= {"valid_range": [-32000, 32000]}
    fit_quickly(data, "persistence").save(tmp_path / "model")
    forecast = fc.load(tmp_path / "model").predict(data)
    fc.write(forecast, tmp_path / "out.nc")
    assert forecast["t2m"].attrs["kind"] == "linear"
    assert forecast["t2m"].attrs["levels"].dtype == "int16"
    assert "valid_range" not in forecast["t2m"].attrs


@pytest.mark.parametrize("name", STORED_CASES)
def test_stored_files_reproduce_their_forecasts(name):
    actual = STORED_CASES[name].serialize_forecast(
        fc.load(STORED_DIRECTORY / f"{name}.fieldcast", **STORED_CASES[name].load_options)
    )
    stored = json.loads((STORED_DIRECTORY / f"{name}.json").read_text())
    assert actual["labels"] == stored["labels"]
    for variable, values in stored["values"].items():
        np.testing.assert_allclose(actual["values"][variable], values, atol=1e-3, rtol=0)


@pytest.fixture(scope="module")
def stored_objects():
    """The (format, kind, fields) of every stored object. Fails on JSON with NaN or Infinity."""
    objects = []
    for name in STORED_CASES:
        with safe_open(STORED_DIRECTORY / f"{name}.fieldcast", "numpy") as file:
            header = file.metadata()
        objects += [
            (int(header["format"]), *stored_object)
            for stored_object in iter_objects(
                migrate_tree(json.loads(header["tree"], parse_constant=pytest.fail), int(header["format"]))
            )
        ]
    return objects


def iter_objects(node):
    match node:
        case {"kind": kind, "fields": fields}:
            yield kind, fields
            yield from iter_objects([*fields.values()])
        case {"dict": items}:
            yield from iter_objects([*items.values()])
        case list():
            for item in node:
                yield from iter_objects(item)


def get_saved_field_names(kind):
    return model_file.get_saved_fields(model_file.resolve_class(kind)).keys()


def get_declaring_class(kind, name):
    """Return the name of the class that declares field `name`, and `name`, so inherited fields count once."""
    owner = next(base for base in model_file.resolve_class(kind).__mro__ if name in inspect.get_annotations(base))
    return owner.__name__, name


def get_network_settings(name):
    return get_model_spec(name).load().settings.model_fields.keys()


def test_stored_files_match_cases():
    assert {
        path.relative_to(STORED_DIRECTORY).with_suffix("").as_posix() for path in STORED_DIRECTORY.rglob("*.*")
    } == STORED_CASES.keys()


def test_stored_files_cover_every_kind_and_field(stored_objects):
    """An empty field does not exercise deserialization. Settings are exempt, since they are scalars."""
    assert {kind for _, kind, _ in stored_objects} == model_file.KINDS.keys()
    filled = {
        get_declaring_class(kind, name)
        for _, kind, fields in stored_objects
        for name, value in fields.items()
        if name in get_saved_field_names(kind) and (value not in (None, [], {"dict": {}}) or kind.endswith("-settings"))
    }
    assert {
        get_declaring_class(kind, name) for kind in model_file.KINDS for name in get_saved_field_names(kind)
    } <= filled


def test_saved_fields_change_only_with_format_version(stored_objects):
    """Otherwise an earlier release would load the file, and silently ignore a new network option."""
    assert {kind for version, kind, _ in stored_objects if version == model_file.FORMAT} == model_file.KINDS.keys()
    for version, kind, fields in stored_objects:
        if version == model_file.FORMAT:
            assert fields.keys() == get_saved_field_names(kind), kind
        if "training_config" in fields:
            assert get_network_settings(fields["name"]) <= fields["settings"]["dict"].keys(), fields["name"]


def test_documented_reader_works_without_fieldcast(tmp_path):
    page = (STORED_DIRECTORY.parents[1] / "docs/development.md").read_text("utf-8")
    (code,) = [block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "def read_model" in block]
    assert "import fieldcast" not in code
    data = make_station_dataset()
    model = fit_quickly(data, "linear", bounds=(0, None))
    model.save(tmp_path / "model.fieldcast")
    with chdir(tmp_path):
        exec(code, names := {})
        actual = names["read_model"]("model.fieldcast")
    assert actual["forecaster"]["transforms"][0]["bounds"] == {"speed": [0, np.inf]}
    for name in ("station", "lat", "delay"):
        np.testing.assert_array_equal(actual["schema"]["grid"]["coords"][name]["values"], data[name].values)
    np.testing.assert_array_equal(actual["forecaster"]["forecaster"]["weights"], model.forecaster.forecaster.weights)
