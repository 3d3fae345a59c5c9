import gzip
import hashlib
import pickle
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pooch
import pytest
import requests
import xarray as xr
from support.fields import fit_quickly, make_record

import fieldcast as fc
from fieldcast.cli.main import main
from fieldcast.data.datasets import moving_mnist
from fieldcast.data.datasets.moving_mnist import _simulate_trajectory, read_digits
from fieldcast.nn.objectives import MeanSquaredErrorObjective

IMAGES = np.pad(np.random.default_rng(0).integers(1, 256, (60, 26, 26), np.uint8), ((0, 0), (1, 1), (1, 1)))
TRAIN, TEST = IMAGES[:40], IMAGES[40:]
NAMES = "train-images-idx3-ubyte", "t10k-images-idx3-ubyte"


def encode_idx(images):
    return np.array([2051, *images.shape], ">u4").tobytes() + images.tobytes()


def to_bytes_set(images):
    return {image.tobytes() for image in images}


@pytest.fixture
def source(tmp_path):
    np.savez(tmp_path / "mnist.npz", x_train=TRAIN, x_test=TEST, y_train=np.zeros(40))
    return tmp_path / "mnist.npz"


def find_digit_corners(clip):
    """Return the top-left corner of the single digit in each frame of `clip`."""
    return np.array([np.argwhere(frame).min(axis=0) - 1 for frame in clip])


def test_trajectory_is_clamped_at_edges():
    assert _simulate_trajectory(0.5, 0.375, 6, 8) == [7, 8, 5, 2, 0, 3]


@pytest.mark.parametrize(("split", "images"), [("train", TRAIN), ("test", TEST)])
def test_digit_comes_from_split_and_moves_at_published_speed(source, split, images):
    clips = fc.moving_mnist(source, split=split, clips=30, frames=40, digits=1)["pixels"].values
    assert clips.dtype == np.float32
    paths = np.array([find_digit_corners(clip) for clip in clips])
    for clip, path in zip(clips, paths, strict=True):
        shown = to_bytes_set(
            np.uint8(np.round(255 * f[y : y + 28, x : x + 28])) for f, (y, x) in zip(clip, path, strict=True)
        )
        assert len(shown) == 1
        assert shown <= to_bytes_set(images)
    assert (paths.min(), paths.max()) == (0, 36)
    free = ((paths[:, 1:] > 0) & (paths[:, 1:] < 36)).all(axis=-1)
    assert np.linalg.norm(np.diff(paths, axis=1), axis=-1)[free].mean() == pytest.approx(3.6, abs=0.1)


def test_overlapping_digits_use_maximum_pixel(tmp_path):
    np.savez(tmp_path / "flat.npz", x_train=np.full((1, 28, 28), 51), x_test=TEST)
    clips = fc.moving_mnist(tmp_path / "flat.npz", clips=5, digits=3)["pixels"].values
    np.testing.assert_allclose(np.unique(clips), [0, 0.2])
    assert np.count_nonzero(clips, axis=(2, 3)).max() > 2 * 28**2


def test_clip_depends_only_on_seed_and_index(source):
    small, large = (fc.moving_mnist(source, clips=n, frames=n)["pixels"] for n in (6, 50))
    expected = small.copy().values
    np.testing.assert_array_equal(large[:6, :6], expected)
    np.testing.assert_array_equal(small[[4, 1, 1], ::-2, 20, [30, 9]], expected[[4, 1, 1]][:, ::-2, 20][..., [30, 9]])
    np.testing.assert_array_equal(small[-1, 2].T, expected[-1, 2].T)
    assert (
        len(to_bytes_set(expected) | to_bytes_set(fc.moving_mnist(source, clips=6, frames=6, seed=1)["pixels"].values))
        == 12
    )


def test_batch_read_renders_only_requested_clips(source):
    tracemalloc.start()
    data = fc.moving_mnist(source, clips=2_000)
    record = make_record(data).load()
    batch = record.read_targets(record.find_origins(10, 10)[[1_999, 7]], 10)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < data.nbytes / 10
    np.testing.assert_array_equal(batch.reshape(2, 10, 64, 64), data["pixels"][[1_999, 7], 10:])


def test_fresh_supplies_new_clips_per_epoch(source, monkeypatch):
    def make_clips(seed):
        return fc.moving_mnist(source, clips=4, frames=4, size=30, seed=seed)

    targets, loss = [], MeanSquaredErrorObjective.compute_loss
    monkeypatch.setattr(
        MeanSquaredErrorObjective, "compute_loss", lambda *args: targets.append(args[-1].numpy()) or loss(*args)
    )
    options = {"history": 2, "horizon": 2, "batch_size": 4, "max_steps": 3, "baseline": None, "climatology": False}
    fit_quickly(make_clips(0), "mlp", fresh=lambda epoch: make_clips(epoch + 1), **options)
    fitted = make_clips(0)["pixels"].values
    assert len(targets) == 3
    for epoch, target in enumerate(targets):
        scaled = (make_clips(epoch + 1)["pixels"].values[:, 2:] - fitted.mean()) / fitted.std()
        np.testing.assert_allclose(np.sort(target[:, :, 0], 0), np.sort(scaled, 0), atol=1e-4)


@pytest.mark.parametrize(("separator", "end"), [(";", "\r\n"), ("\t", "\n"), (",", ",\n")])
def test_spreadsheet_csv_gives_same_digits(tmp_path, separator, end):
    rows = [separator.join(map(str, image.ravel())) for image in IMAGES]
    (tmp_path / "digits.csv").write_text(end.join([*rows, separator * 783, ""]), "utf-8-sig")
    train, test = (to_bytes_set(read_digits(tmp_path / "digits.csv", split)) for split in ("train", "test"))
    assert train | test == to_bytes_set(IMAGES)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("linear", {}, "linear is not one"),
        ("mlp", {"baseline": "persistence"}, "Set baseline=None"),
        ("mlp", {"baseline": None}, r"fresh\(0\) gave 3 clips of 8 steps, but the data has 4 clips"),
    ],
)
def test_invalid_fresh_clips_are_rejected(source, model, options, message):
    data = fc.moving_mnist(source, clips=4, frames=8, size=30)
    with pytest.raises(fc.FieldcastError, match=message):
        fit_quickly(data, model, fresh=lambda _: data.isel(sample=slice(3)), **options)


def test_clips_support_fit_predict_and_evaluate(source):
    train, test = (fc.moving_mnist(source, split=split, clips=6, frames=7, size=32) for split in ("train", "test"))
    model = fit_quickly(train, "linear")
    forecast = model.predict(test.isel(time=slice(4)))["pixels"]
    assert forecast.sizes == {"sample": 6, "time": 3, "y": 32, "x": 32}
    assert 0 <= forecast.min() <= forecast.max() <= 1
    published = np.square(forecast.values - test["pixels"].values[:, 4:]).sum(axis=(2, 3)).mean()
    assert fc.evaluate(model, test, by_lead=False, frame_sums=True)["frame_mse"].iloc[0] == pytest.approx(
        published, 1e-4
    )
    with pytest.raises(fc.FieldcastError, match="nothing to score"):
        fc.evaluate(model, train)


@pytest.mark.parametrize(("suffix", "pack"), [("", bytes), (".gz", gzip.compress)])
def test_idx_files_keep_split_for_any_source_form(tmp_path, suffix, pack):
    paths = [tmp_path / f"{name}{suffix}" for name in NAMES]
    for path, images in zip(paths, (TRAIN, np.concatenate([TEST, TRAIN[:2]])), strict=True):
        path.write_bytes(pack(encode_idx(images)))
    for source_path in (tmp_path, str(paths[0]), paths[1], paths):
        np.testing.assert_array_equal(read_digits(source_path, "train"), TRAIN)
        np.testing.assert_array_equal(read_digits(source_path, "test"), TEST)


@pytest.mark.parametrize("header", [False, True, [f"pixel{n}" for n in range(785)]], ids=["none", "numbers", "names"])
@pytest.mark.parametrize("label", [0, 784])
def test_single_file_split_is_independent_of_order_and_format(tmp_path, header, label):
    rows = np.insert(IMAGES.reshape(60, -1), label, np.arange(60) % 10, axis=1)
    pd.DataFrame(rows[::-1]).to_csv(tmp_path / "digits.csv.gz", header=header, index=False)
    (tmp_path / NAMES[0]).write_bytes(encode_idx(IMAGES))
    train, test = (to_bytes_set(read_digits(tmp_path / "digits.csv.gz", split)) for split in ("train", "test"))
    assert train | test == to_bytes_set(IMAGES)
    assert not train & test
    assert test == to_bytes_set(read_digits(tmp_path, "test"))


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"a,b\n1,2\n",
        b"PK\3\4",
        encode_idx(TRAIN)[:-5],
        encode_idx(TRAIN)[:9],
        gzip.compress(encode_idx(TRAIN))[:99],
        pickle.dumps(TRAIN),
    ],
    ids=range(7),
)
def test_non_mnist_file_is_rejected(tmp_path, content):
    (tmp_path / "digits").write_bytes(content)
    with pytest.raises(fc.FieldcastError, match="Cannot read MNIST"):
        fc.moving_mnist(tmp_path / "digits")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x_train": TRAIN.astype(object)}, "allow_pickle"),
        ({"x_train": TRAIN / 255}, "not integers"),
        ({"images": TRAIN}, "neither x_train"),
        ({"x_train": TRAIN, "x_test": TRAIN}, "no digits"),
    ],
)
def test_invalid_npz_is_rejected(tmp_path, arrays, message):
    np.savez(tmp_path / "other.npz", **arrays)
    with pytest.raises(fc.FieldcastError, match=message):
        fc.moving_mnist(tmp_path / "other.npz", split="test")


@pytest.mark.parametrize("option", [{"split": "valid"}, {"clips": 0}, {"digits": 0}, {"size": 28}, {"seed": -1}])
def test_error_names_invalid_option(source, option):
    with pytest.raises(fc.FieldcastError, match=next(iter(option))):
        fc.moving_mnist(source, **option)


@pytest.fixture
def mock_responses(tmp_path, monkeypatch):
    """The response for each URL. The downloader is mocked, so no connection is made."""
    files = {f"{name}.gz": gzip.compress(encode_idx(images)) for name, images in zip(NAMES, (TRAIN, TEST), strict=True)}
    responses = {f"second/{name}": content for name, content in files.items()}

    def mock_download(url, path, _):
        if url not in responses:
            raise requests.ConnectionError(url)
        Path(path).write_bytes(responses[url])

    monkeypatch.setattr(moving_mnist, "MIRRORS", ("first/", "second/"))
    monkeypatch.setattr(
        moving_mnist, "SHA256", {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    )
    monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / name)
    monkeypatch.setattr(pooch.core, "choose_downloader", lambda *_, **__: mock_download)
    return responses


def test_download_tries_all_mirrors_and_caches(mock_responses):
    np.testing.assert_array_equal(read_digits(None, "train"), TRAIN)
    mock_responses.clear()
    np.testing.assert_array_equal(read_digits(None, "test"), TEST)


def test_failed_download_reports_reason_and_leaves_no_files(mock_responses, tmp_path):
    mock_responses[f"second/{NAMES[0]}.gz"] = b"cut short"
    with pytest.raises(fc.FieldcastError, match="wrong checksum"):
        fc.moving_mnist()
    mock_responses.clear()
    with pytest.raises(fc.FieldcastError, match=r"ConnectionError.*\n.*offline"):
        fc.moving_mnist()
    assert not list((tmp_path / "fieldcast").iterdir())


@pytest.mark.parametrize(("name", "status"), [("clips.nc", 0), ("clips.csv", 2)])
def test_command_writes_same_clips_as_api(source, tmp_path, monkeypatch, name, status):
    options = ["-o", str(tmp_path / name), "--split", "test", "--clips", "3", "--digits", "3"]
    monkeypatch.setattr(sys, "argv", ["fieldcast", "moving-mnist", str(source), *options])
    with pytest.raises(SystemExit, match=str(status)):
        main()
    if not status:
        xr.testing.assert_equal(fc.read(tmp_path / name), fc.moving_mnist(source, split="test", clips=3, digits=3))


def test_real_clips_match_published_mean_and_std(real_data):
    pixels = fc.moving_mnist(real_data / "grids/mnist_5k.csv.gz", clips=300)["pixels"].values
    assert (pixels.mean(), pixels.std()) == pytest.approx((0.047, 0.194), rel=0.05)  # Bi-PredRNN, section 4.1
