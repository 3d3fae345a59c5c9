"""The format 1 migration, on hand-written trees."""

import pytest

from fieldcast.serialization.migrations import migrate_tree


def make_node(kind, **fields):
    return {"kind": kind, "fields": fields}


def test_nested_transforms_become_pipelines():
    linear = make_node("linear")
    auto = make_node("auto", inner=make_node("deseasoned", inner=make_node("standardised", inner=linear)))
    selected = make_node(
        "pipeline", transforms=[make_node("deseasonalizer"), make_node("standard-scaler")], forecaster=linear
    )
    assert migrate_tree(make_node("bounded", inner=auto, reach=3), 1) == make_node(
        "pipeline",
        transforms=[make_node("constraint-transform", lookback_steps=3)],
        forecaster=make_node("auto", pipeline=selected),
    )


@pytest.mark.parametrize(
    ("name", "stored", "expected"),
    [
        ("unet", ["body", "inward.0.widen"], ["body", "encoder.0.up_projection"]),
        ("unet", 0.5, 0.5),
        ("own-network", ["inward"], ["inward"]),
    ],
)
def test_frozen_layers_of_built_in_networks_are_renamed(name, stored, expected):
    tree = migrate_tree(make_node("model", name=name, options={"dict": {"freeze": stored}}), 1)
    assert tree["fields"]["options"] == {"dict": {"freeze": expected}}


def test_network_options_are_divided_into_settings_and_results():
    options = {"width": 8, "learning_rate": 0.1, "max_steps": 7, "tile": 16, "mask_ratio": 0.5}
    stored = make_node("pretrained", name="unet", options={"dict": options}, weights={"dict": {}}, trained={"dict": {}})
    assert migrate_tree(stored, 1) == make_node(
        "masked-autoencoder",
        name="unet",
        settings={"dict": {"width": 8}},
        training_config=make_node("training-settings", learning_rate=0.1, max_steps=7, tile=16),
        masking=make_node("masking-settings", mask_ratio=0.5),
        weights={"dict": {}},
        training_result=make_node("training-report", step_count=7, tile=16),
    )
