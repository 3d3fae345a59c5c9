from dataclasses import replace

import libpysal
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.sparse.csgraph import shortest_path

import fieldcast as fc
from fieldcast.core.errors import DataError, FileError, OptionError
from fieldcast.core.geometry import Geometry
from fieldcast.data.grid import Grid
from fieldcast.io.coordinates import get_spatial_dims
from fieldcast.serialization import model_file
from fieldcast.spatial.weights import WeightSettings, build_spatial_weights, describe_weights, get_max_spatial_order

pytestmark = pytest.mark.filterwarnings("ignore:The weights matrix is not fully connected")

GENERAL_KINDS = ("uniform", "inverse-distance", "knn", "distance-band", "cross-correlation")
CUSTOM_MATRIX = np.array([[0, 2, 1], [0.5, 0, 0], [0, -1, 0]])
LABELED_MATRIX = pd.DataFrame(CUSTOM_MATRIX, list("ABC"), list("ABC"))


def make_stations(coordinates, is_geographic=False, mask=None):
    size = len(coordinates)
    names = np.array([chr(65 + index) if size < 27 else f"S{index}" for index in range(size)])
    mask = np.ones(size, bool) if mask is None else np.array(mask, bool)
    return Geometry((size,), mask, (False,), np.ones(size), np.array(coordinates, float), is_geographic, names)


def make_collinear_stations(*positions, mask=None):
    return make_stations([(0, position) for position in positions], mask=mask)


def build_geometry(field):
    return Grid.from_field(field, get_spatial_dims(field)).build_geometry()


def make_grid_geometry(height, width, **changes):
    return replace(build_geometry(xr.DataArray(np.zeros((height, width)), dims=("y", "x"))), **changes)


def sample_points(size, seed=0):
    return np.random.default_rng(seed).uniform(0, 50, (size, 2))


def build_dense_weights(geometry, weights="auto", orders=1, series=None, **options):
    settings = WeightSettings.parse({"weights": weights, **options})
    return [matrix.csr.toarray() for matrix in build_spatial_weights(settings, geometry, orders, lambda: series)]


def to_dense(oracle):
    oracle.transform = "r"
    matrix, ids = oracle.full()
    order = np.argsort(ids)
    return matrix[order][:, order]


def test_geometry_follows_dimension_order():
    field = xr.DataArray(np.zeros((2, 3)), {"lon": [10, 20], "lat": [1, 2, 3]}, ("lon", "lat"))
    geometry = build_geometry(field)
    assert geometry.is_geographic
    assert geometry.coordinates[[0, 1, 3]].tolist() == [[1, 10], [2, 10], [1, 20]]


def test_geometry_prefers_geographic_then_planar_then_index_coordinates():
    plane = xr.DataArray(np.zeros((2, 2)), {"y": [100, 200], "x": [5, 6]}, ("y", "x"))
    curved = plane.assign_coords(lat=(("x", "y"), [[1, 2], [3, 4]]), lon=(("y", "x"), [[5, 6], [7, 8]]))
    assert build_geometry(curved).coordinates.tolist() == [[1, 5], [3, 6], [2, 7], [4, 8]]
    for field in (plane, plane.assign_coords(lat=50.0, lon=8.0)):
        assert build_geometry(field).coordinates.tolist() == [[100, 5], [100, 6], [200, 5], [200, 6]]
        assert not build_geometry(field).is_geographic
    assert make_grid_geometry(2, 2).coordinates.tolist() == [[0, 0], [0, 1], [1, 0], [1, 1]]


def test_geometry_preserves_station_order_of_wide_table():
    table = pd.DataFrame(np.ones((4, 3)), pd.date_range("2020", periods=4), ["Cork", "Athy", "Birr"])
    station_table = pd.DataFrame({"station": ["Athy", "Birr", "Cork"], "lat": [53, np.nan, 51], "lon": [-7, -8, -9]})
    geometry = build_geometry(fc.read(table, stations=station_table)["value"])
    assert geometry.names.tolist() == ["Cork", "Athy", "Birr"]
    assert geometry.has_coordinates.tolist() == [True, True, False]


@pytest.mark.parametrize("kind", ["rook", "queen"])
@pytest.mark.parametrize("shape", [(5, 7), (1, 6), (2, 5), (6, 1)])
def test_contiguity_matches_libpysal(kind, shape):
    oracle = libpysal.weights.lat2W(*shape, rook=kind == "rook")
    expected = [to_dense(libpysal.weights.higher_order(oracle, order)) for order in (1, 2, 3)]
    np.testing.assert_allclose(build_dense_weights(make_grid_geometry(*shape), kind, 3), expected)


def test_rook_weights_wrap_periodic_longitude():
    field = xr.DataArray(np.zeros((2, 4)), {"lat": [0, 10], "lon": [0, 90, 180, 270]}, ("lat", "lon"))
    np.testing.assert_allclose(build_dense_weights(build_geometry(field))[0][0] * 3, [0, 1, 0, 1, 1, 0, 0, 0])


def test_graph_orders_skip_masked_cells():
    first, second = build_dense_weights(make_grid_geometry(2, 3, mask=np.array([1, 0, 1, 1, 1, 1], bool)), orders=2)
    assert first[0].tolist() == [0, 0, 0, 1, 0, 0]
    assert second[0].tolist() == [0, 0, 0, 0, 1, 0]


def test_knn_and_distance_band_match_libpysal():
    points = sample_points(90)
    np.testing.assert_allclose(
        build_dense_weights(make_stations(points), "knn", neighbours=5)[0], to_dense(libpysal.weights.KNN(points, 5))
    )
    narrowest = libpysal.weights.min_threshold_distance(points) + 1e-9
    for band, threshold in ((None, narrowest), (4, 4), (12, 12)):
        oracle = libpysal.weights.DistanceBand(points, threshold, silence_warnings=True)
        np.testing.assert_allclose(build_dense_weights(make_stations(points), "band", band=band)[0], to_dense(oracle))


@pytest.mark.filterwarnings("ignore:divide by zero:RuntimeWarning:scipy")
def test_inverse_distance_matches_libpysal():
    points = sample_points(30)
    oracle = libpysal.weights.DistanceBand(points, 1e3, alpha=-2, binary=False)
    np.testing.assert_allclose(build_dense_weights(make_stations(points), power="2")[0], to_dense(oracle))


def test_distance_is_great_circle_across_antimeridian():
    geometry = make_stations([(0, 175), (0, -175), (30, 175)], is_geographic=True)
    np.testing.assert_allclose(build_dense_weights(geometry)[0][0], [0, 3 / 4, 1 / 4])
    assert build_dense_weights(geometry, band=1112)[0][0].tolist() == [0, 1, 0]  # ten degrees are 1111.95 km
    with pytest.raises(OptionError, match="no spatial order 1"):
        build_dense_weights(geometry, band=1111)


def test_higher_orders_use_next_ranks_and_next_band():
    geometry = make_collinear_stations(0, 1, 2.5, 4.5, 7)
    assert [matrix[0].tolist() for matrix in build_dense_weights(geometry, "knn", 2, neighbours=2)] == [
        [0, 0.5, 0.5, 0, 0],
        [0, 0, 0, 0.5, 0.5],
    ]
    assert [matrix[0].argmax() for matrix in build_dense_weights(geometry, "band", 3, band=2)] == [1, 2, 3]


def test_small_network_splits_neighbors_only_for_multiple_orders():
    geometry = make_collinear_stations(0, 1, 3, 4, 12)
    assert get_max_spatial_order(WeightSettings(), geometry) == 1
    rows = [matrix[0] for matrix in build_dense_weights(geometry, orders=2)]
    np.testing.assert_allclose(rows, [[0, 0.75, 0.25, 0, 0], [0, 0, 0, 0.75, 0.25]])


def test_knn_breaks_ties_by_lower_index():
    assert build_dense_weights(make_grid_geometry(9, 9), "knn", neighbours=1)[0][40].argmax() == 31
    ring = make_stations([(90, 0), *((80, lon) for lon in range(0, 360, 10))], is_geographic=True)
    assert np.flatnonzero(build_dense_weights(ring, "knn", neighbours=3)[0][0]).tolist() == [1, 2, 3]


def test_inverse_distance_treats_zero_distance_as_half_of_nearest():
    np.testing.assert_allclose(
        build_dense_weights(make_collinear_stations(0, 0, 2, 4))[0][0], np.array([0, 4, 2, 1]) / 7
    )
    np.testing.assert_allclose(build_dense_weights(make_collinear_stations(5, 5, 5))[0], (1 - np.eye(3)) / 2)


def test_cross_correlation_matches_definition():
    series = np.random.default_rng(0).normal(size=(200, 4))
    series[1:, 0] -= series[:-1, 2]
    z = series - series.mean(0)
    expected = z[1:].T @ z[:-1] / np.sqrt(np.outer((z**2).sum(0), (z**2).sum(0))) * (1 - np.eye(4))
    actual = build_dense_weights(make_collinear_stations(0, 1, 2, 3), "correlation", series=series)[0]
    np.testing.assert_allclose(actual, expected / np.abs(expected).sum(1, keepdims=True))
    assert actual[0, 2] < -0.7


def test_cross_correlation_is_zero_for_constant_station():
    series = np.random.default_rng(0).normal(size=(50, 4))
    series[:, 1], series[::3, 2], series[:, 3] = 0.1, np.nan, np.nan
    actual = np.abs(build_dense_weights(make_collinear_stations(0, 1, 2, 3), "correlation", series=series)[0])
    np.testing.assert_allclose([actual.sum(0), actual.sum(1)], [[1, 0, 1, 0]] * 2)


def test_auto_without_coordinates_uses_uniform_or_cross_correlation():
    np.testing.assert_allclose(build_dense_weights(make_collinear_stations(0, np.nan, 2))[0], (1 - np.eye(3)) / 2)
    series = np.random.default_rng(0).normal(size=(300, 80))
    series[1:, 3] += series[:-1, 70]
    actual = build_dense_weights(replace(make_stations(sample_points(80)), coordinates=None), series=series)[0]
    assert actual[3].argmax() == 70
    assert ((actual != 0).sum(axis=1) == 8).all()


@pytest.mark.parametrize("kind", [*GENERAL_KINDS, "rook", "queen"])
def test_weights_are_sparse_on_large_grid(kind):
    geometry = make_grid_geometry(128, 128)
    series = np.random.default_rng(0).normal(size=(10, geometry.size))
    for matrix in build_spatial_weights(WeightSettings(weights=kind), geometry, 2, lambda: series):
        assert geometry.size <= matrix.csr.nnz <= 16 * geometry.size


@given(st.sampled_from([*GENERAL_KINDS, "auto"]), st.integers(1, 90), st.booleans(), st.integers(0, 99))
def test_orders_are_disjoint_and_row_normalized(kind, size, geographic, seed):
    rng = np.random.default_rng(seed)
    geometry = make_stations(rng.integers(0, 7, (size, 2)) * 15, geographic, rng.random(size) < 0.9)
    series, max_order = rng.normal(size=(30, size)), get_max_spatial_order(WeightSettings(weights=kind), geometry)
    assert (max_order > 0) == (geometry.mask.sum() > 1)
    matrices = np.reshape(build_dense_weights(geometry, kind, max_order, series), (max_order, size, size))
    assert ((matrices != 0).sum(axis=0) <= np.outer(geometry.mask, geometry.mask) * (1 - np.eye(size))).all()
    assert set(np.abs(matrices).sum(axis=2).round(12).ravel()) <= {0, 1}
    if max_order:
        np.testing.assert_allclose(np.abs(matrices[0]).sum(axis=1), geometry.mask)
        np.testing.assert_allclose(build_dense_weights(geometry, kind, 1, series)[0], matrices[0])


@given(st.integers(1, 6), st.integers(1, 6), st.booleans(), st.sampled_from(["rook", "queen"]), st.integers(0, 99))
def test_orders_equal_graph_distances_on_any_mask(height, width, wraps, kind, seed):
    mask = np.random.default_rng(seed).random(height * width) < 0.75
    geometry = make_grid_geometry(height, width, mask=mask, periodic_axes=(False, wraps))
    down, across = np.abs(geometry.coordinates[:, None] - geometry.coordinates).T
    across = np.minimum(across, width - across) if wraps else across
    steps = shortest_path(((down + across if kind == "rook" else np.maximum(down, across)) == 1) & np.outer(mask, mask))
    max_order = get_max_spatial_order(WeightSettings(weights=kind), geometry)
    assert max_order == min(3, steps[np.isfinite(steps)].max())
    for order, matrix in enumerate(build_dense_weights(geometry, kind, max_order), 1):
        np.testing.assert_array_equal(matrix > 0, steps == order)


@pytest.mark.parametrize(
    ("spelling", "kind"),
    [("Inverse Distance", "inverse-distance"), ("k_nearest", "knn"), ("IDW", "inverse-distance"), (None, "auto")],
)
def test_weight_settings_accept_kind_aliases(spelling, kind):
    assert WeightSettings(weights=spelling).weights == kind


def test_describe_weights_names_kind_and_neighbor_count():
    assert describe_weights(WeightSettings(), make_grid_geometry(3, 3)) == "rook weights"
    assert (
        describe_weights(WeightSettings(), make_stations(sample_points(99)))
        == "inverse-distance weights on 8 neighbours"
    )


@pytest.mark.parametrize(
    "form",
    [
        CUSTOM_MATRIX,
        CUSTOM_MATRIX.tolist(),
        [CUSTOM_MATRIX],
        sparse.coo_matrix(CUSTOM_MATRIX),
        sparse.lil_array(CUSTOM_MATRIX),
        pd.DataFrame(CUSTOM_MATRIX),
        LABELED_MATRIX.iloc[[2, 0, 1], [1, 0, 2]],
        LABELED_MATRIX.reset_index(),
        LABELED_MATRIX.reset_index(drop=True),
        xr.DataArray(LABELED_MATRIX.iloc[::-1]),
    ],
)
def test_custom_matrix_is_used_unchanged(form):
    np.testing.assert_array_equal(build_dense_weights(make_collinear_stations(0, 1, 2), form), [CUSTOM_MATRIX])


@pytest.mark.parametrize("frame", [LABELED_MATRIX, pd.DataFrame(CUSTOM_MATRIX)])
@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"index": False},
        {"index": False, "header": False},
        {"sep": ";"},
        {"quoting": 1},
        {"sep": "\t", "lineterminator": "\r"},
    ],
)
def test_csv_matrix_is_read_with_or_without_labels(tmp_path, frame, layout):
    frame.to_csv(path := tmp_path / "w.csv", **layout)
    np.testing.assert_array_equal(build_dense_weights(make_collinear_stations(0, 1, 2), str(path)), [CUSTOM_MATRIX])
    np.testing.assert_array_equal(
        build_dense_weights(make_collinear_stations(0, 1, 2), f"{path},{path}", 2), [CUSTOM_MATRIX, CUSTOM_MATRIX]
    )


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig"])
def test_csv_matrix_accepts_decimal_commas_and_other_encodings(tmp_path, encoding):
    first = "Zürich" if encoding == "cp1252" else "Zu\u0308rich"
    (path := tmp_path / "w.csv").write_text(f";Zürich;Bern\n{first};0;0,25\nBern;1,125;0\n", encoding)
    custom_weights = WeightSettings(weights=path).weights
    assert custom_weights.labels[0].tolist() == ["Zürich", "Bern"]
    assert custom_weights.matrices[0].csr.toarray().tolist() == [[0, 0.25], [1.125, 0]]


def test_csv_matrix_rejects_ambiguous_thousands_separator(tmp_path):
    (path := tmp_path / "w.csv").write_text(";a;b\na;0;1,250\nb;2;0\n")
    with pytest.raises(OptionError, match="1,250"):
        WeightSettings(weights=path)


def test_numeric_station_labels_are_matched_by_name():
    geometry = replace(make_collinear_stations(0, 1, 2), names=np.array(["2", "1", "0"]))
    np.testing.assert_array_equal(
        build_dense_weights(geometry, pd.DataFrame(CUSTOM_MATRIX, [0, 1, 2], [0, 1, 2])), [CUSTOM_MATRIX[::-1, ::-1]]
    )


def test_custom_higher_orders_come_from_list_or_graph():
    np.testing.assert_array_equal(
        build_dense_weights(make_collinear_stations(0, 1, 2), [CUSTOM_MATRIX.tolist(), CUSTOM_MATRIX.T], 2),
        [CUSTOM_MATRIX, CUSTOM_MATRIX.T],
    )
    assert build_dense_weights(make_collinear_stations(0, 1, 2), CUSTOM_MATRIX, 2)[1].tolist() == [
        [0, 0, 0],
        [0, 0, 1],
        [1, 0, 0],
    ]


def test_weight_of_masked_station_is_redistributed():
    matrix = np.array([[0, 1, 3, 4], [0, 0, 0, 2], [1, 1, 0, 0], [1, 1, 1, 0]])
    geometry = make_collinear_stations(0, 1, 2, 3, mask=[1, 1, 1, 0])
    assert build_dense_weights(geometry, matrix)[0].tolist() == [[0, 2, 6, 0], [0, 0, 0, 0], [1, 1, 0, 0], [0, 0, 0, 0]]
    np.testing.assert_array_equal(build_dense_weights(geometry, CUSTOM_MATRIX)[0], np.pad(CUSTOM_MATRIX, (0, 1)))


def test_custom_weights_round_trip_through_model_file(tmp_path):
    settings = WeightSettings(weights=[LABELED_MATRIX.iloc[::-1], CUSTOM_MATRIX.T])
    model_file.write(settings.weights, tmp_path / "w")
    np.testing.assert_array_equal(
        build_dense_weights(make_collinear_stations(0, 1, 2), model_file.read(tmp_path / "w"), 2),
        [CUSTOM_MATRIX, CUSTOM_MATRIX.T],
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "quen"}, "Did you mean 'queen'"),
        ({"weights": "rook"}, "need a grid"),
        ({"weights": "rook", "band": 3}, "band=3 has no effect"),
        ({"weights": CUSTOM_MATRIX, "neighbours": 3}, "neighbours=3 has no effect"),
        ({"neighbours": "0"}, "neighbours='0' is not allowed"),
        ({"orders": 3}, "no spatial order 3"),
        ({"weights": "knn", "neighbours": 2, "orders": 2}, "Lower `spatial_order` to 1"),
        ({"weights": [CUSTOM_MATRIX, CUSTOM_MATRIX], "orders": 3}, "no spatial order 3"),
        ({"weights": np.zeros((300, 200))}, r"shape \(300, 200\)"),
        ({"weights": np.zeros((300, 300))}, "300 x 300, but the data has 3"),
        ({"weights": []}, "square"),
        ({"weights": True}, "square"),
        ({"weights": {"A": 1}}, "not a matrix of numbers"),
        ({"weights": [[0, 1], [1]]}, "not a matrix of numbers"),
        ({"weights": CUSTOM_MATRIX * 1j}, "not a matrix of numbers"),
        ({"weights": LABELED_MATRIX.replace(2, "two")}, "not a matrix of numbers"),
        ({"weights": LABELED_MATRIX.replace(2, np.nan)}, "nan in row A, column B"),
        ({"weights": sparse.csr_array(CUSTOM_MATRIX) * np.inf}, "finite"),
        ({"weights": CUSTOM_MATRIX + np.eye(3)}, "diagonal"),
        ({"weights": LABELED_MATRIX.rename(columns={"C": "Z"})}, "one row and one column for C, Z"),
        ({"weights": pd.DataFrame(CUSTOM_MATRIX, list("ABZ"), list("ABZ"))}, "names Z"),
        ({"weights": LABELED_MATRIX.iloc[:2, :2]}, "no row and column for C"),
    ],
)
def test_invalid_options_raise_concise_error(options, message):
    with pytest.raises(OptionError, match=message) as caught:
        build_dense_weights(make_collinear_stations(0, 1, 2), **options)
    assert len(str(caught.value)) < 300


def test_errors_name_missing_coordinates_and_files(tmp_path):
    with pytest.raises(DataError, match="none for B"):
        build_dense_weights(make_collinear_stations(0, np.nan, 2), "knn")
    (tmp_path / "empty.csv").touch()
    for name in ("absent.csv", "empty.csv"):
        with pytest.raises(FileError, match=name):
            WeightSettings(weights=str(tmp_path / name))


def test_weights_above_pair_limit_are_rejected():
    for options in ({"band": 1000}, {"neighbours": 10_000}):
        with pytest.raises(OptionError, match="limit"):
            build_dense_weights(make_grid_geometry(128, 128), **options)


def test_weights_match_irish_wind_reference(real_data):
    directory = real_data / "reference/irish_wind_starima"
    geometry = build_geometry(fc.read(directory / "wind_input.csv", stations=directory / "stations.csv")["value"])
    expected = pd.read_csv(directory / "weights.csv", index_col=0).to_numpy()
    for weights in ("auto", "inverse-distance", directory / "weights.csv"):
        np.testing.assert_allclose(build_dense_weights(geometry, weights)[0], expected, rtol=0, atol=1e-13)


def test_default_weights_are_normalized_on_real_networks(real_data):
    for directory in sorted((real_data / "stations").iterdir()):
        field = next(variable for variable in fc.read(directory).data_vars.values() if "time" in variable.dims)
        geometry = build_geometry(field)
        for kind in ("auto", *GENERAL_KINDS) if geometry.has_coordinates.all() else ("auto",):
            first = build_dense_weights(
                geometry, kind, get_max_spatial_order(WeightSettings(weights=kind), geometry), field.values
            )[0]
            np.testing.assert_allclose(np.abs(first).sum(axis=1)[field.notnull().any("time")], 1)


def test_csv_matrix_skips_blank_rows_and_columns(tmp_path):
    (tmp_path / "weights.csv").write_text("station,a,b,\na,0,2,\n,,,\nb,3,0,\n")
    custom_weights = WeightSettings(weights=tmp_path / "weights.csv").weights
    np.testing.assert_array_equal(custom_weights.matrices[0].csr.toarray(), [[0, 2], [3, 0]])
