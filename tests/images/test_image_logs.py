import io

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from PIL import Image
from support.cli import rlpipe
from support.spot import STEPS, Spot, flat_arrays, play, spot_pipeline, write_log

from rlpipe.config.data import DataSettings
from rlpipe.data.dataset import Dataset
from rlpipe.errors import InputError
from rlpipe.ingest.convert import inspect
from rlpipe.spaces.images import ImagePart
from rlpipe.training.experience.batch import shifted


def read(path, out):
    out.mkdir()
    summary = inspect(DataSettings(path=str(path)), out=out)
    dataset = Dataset(out)
    sides = dataset.layout.stored, dataset.layout.next_stored
    return summary, dataset, [dataset.filled(dataset.table[:, side]) for side in sides]


def rows(images):
    return np.reshape(images, (len(images), -1))


@pytest.mark.parametrize("suffix", [".hdf5", ".npz"])
@pytest.mark.parametrize("layout", ["last", "first", "grey", "dict"])
def test_flat_files_give_each_pixel_and_store_it_once(tmp_path, suffix, layout):
    path, arrays = tmp_path / f"log{suffix}", flat_arrays(episodes=3, layout=layout)
    write_log(path, episodes=3, layout=layout) if suffix == ".hdf5" else np.savez(path, **arrays)
    summary, dataset, found = read(path, tmp_path / "out")
    upright = flat_arrays(episodes=3, layout="grey" if layout == "grey" else "last")
    for flat, name in zip(found, ("observations", "next_observations"), strict=True):
        assert np.array_equal(flat[:, layout == "dict" :], rows(upright[name]))
    stored = (dataset.folder / "images.u8").stat().st_size
    assert stored == 3 * (STEPS + 1) * (8 + upright["observations"][0].size)
    left_out = [each.message for each in summary.findings if each.kind == "text-left-out"]
    assert any("observations/mission" in text for text in left_out) == (layout == "dict")


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
@pytest.mark.parametrize("jpeg", [True, False])
def test_minari_is_read_as_minari_reads_it(tmp_path, monkeypatch, data_format, jpeg):
    monkeypatch.setattr("support.spot.SIDE", 32)  # Minari encodes nothing smaller.
    env, buffers = Spot(layout="dict"), []
    for seen, actions, rewards in play(3, layout="dict"):
        columns = {key: [each[key] for each in seen] for key in seen[0]}
        ends = np.arange(STEPS) == STEPS - 1
        steps = {"actions": actions, "rewards": rewards, "infos": {}}
        buffers.append(
            EpisodeBuffer(
                observations=columns, terminations=ends & False, truncations=ends, **steps
            )
        )
    (tmp_path / "log").mkdir()
    spaces = env.observation_space, env.action_space
    storage = MinariStorage.new(
        tmp_path / "log/data", *spaces, data_format=data_format, jpeg_encoding=jpeg
    )
    storage.update_episodes(buffers)
    summary, _, (seen, after) = read(tmp_path / "log", tmp_path / "out")
    theirs = [each["observations"]["camera"] for each in storage.get_episodes(range(3))]
    assert np.array_equal(seen[:, 1:], rows(np.concatenate([each[:-1] for each in theirs])))
    assert np.array_equal(after[:, 1:], rows(np.concatenate([each[1:] for each in theirs])))
    assert summary.images == {"camera": (32, 32, 3)}
    assert "text-left-out" in [each.kind for each in summary.findings]


def test_d3rlpy_episodes_of_an_image_and_a_vector(tmp_path):
    episodes = list(play(3, layout="first"))
    with h5py.File(tmp_path / "log.h5", "w") as file:
        file["num_episodes"] = 3
        for n, (seen, actions, rewards) in enumerate(episodes):
            file[f"observations_{n}_0"], file[f"observations_{n}_1"] = seen[:-1], rewards[:, None]
            file[f"actions_{n}"], file[f"rewards_{n}"], file[f"terminated_{n}"] = (
                actions,
                rewards,
                0,
            )
    _, _, (_, after) = read(tmp_path / "log.h5", tmp_path / "out")
    assert np.array_equal(after[: STEPS - 1, 0], episodes[0][2][1:])
    assert np.array_equal(after[0, 1:], episodes[0][0][1].transpose(1, 2, 0).ravel())


def test_episodes_that_differ_only_in_their_images_are_no_copies(tmp_path):
    arrays = flat_arrays(episodes=4)
    np.savez(
        tmp_path / "log.npz", **arrays | {"actions": np.arange(40) % 2, "rewards": np.ones(40)}
    )
    summary, dataset, _ = read(tmp_path / "log.npz", tmp_path / "out")
    assert summary.episodes == len(set(dataset.episodes["key"])) == 4


@pytest.mark.parametrize("out", ["copy.hdf5", "copy"])
def test_convert_keeps_every_pixel(tmp_path, out):
    file = spot_pipeline(tmp_path, {"layout": "first"})
    assert rlpipe("convert", file, "--out", tmp_path / out).status == 0
    one, other = (read(tmp_path / name, tmp_path / f"{name}.out")[2] for name in ("log.hdf5", out))
    assert np.array_equal(one, other)


def png(side):
    Image.new("RGB", (side, side)).save(content := io.BytesIO(), "PNG")
    return np.frombuffer(content.getvalue(), np.uint8)


@pytest.mark.parametrize(
    ("observations", "cause"),
    [
        (np.zeros((2, 32, 32, 3), np.float32), "should be uint8"),
        (np.zeros((2, 4, 8, 8, 3), np.uint8), "`history` stacks frames"),
        ([png(8), png(9)], r"observations\[1\] has shape \(9, 9, 3\)"),
        ([png(8), png(8)[:45]], r"observations\[1\] cannot be read"),
        ([png(4100), png(8)], "over 16,777,216 pixels"),
    ],
)
def test_what_is_no_usable_image_is_refused_with_the_cause(tmp_path, observations, cause):
    with h5py.File(tmp_path / "log.hdf5", "w") as file:
        kind = h5py.vlen_dtype(np.uint8) if isinstance(observations, list) else None
        if kind:
            file.create_dataset("observations", (2,), kind)
            file["observations"][0], file["observations"][1] = observations
        else:
            file["observations"] = observations
        file.update({"actions": [0, 1], "rewards": [0.0, 1.0]})
    with pytest.raises(InputError, match=cause):
        inspect(DataSettings(path=str(tmp_path / "log.hdf5")))


@given(st.integers(4, 40), st.integers(4, 40), st.integers(1, 48), st.booleans())
def test_a_shrunk_pixel_is_the_rounded_mean_of_its_block(height, width, longest, first):
    pixels = np.random.default_rng(longest).integers(256, size=(height, width, 3), dtype=np.uint8)
    given = pixels.transpose(2, 0, 1) if first else pixels
    image = ImagePart(shape=given.shape, longest=longest)
    low, narrow, _ = image.small
    assert max(low, narrow) == min(longest, max(height, width))
    small = image.flatten(given).reshape(image.small)
    down, across = np.arange(height) * low // height, np.arange(width) * narrow // width
    for row, column in ((0, 0), (low // 2, narrow - 1)):
        mean = pixels[down == row][:, across == column].mean((0, 1))
        assert np.array_equal(small[row, column], np.floor(mean + 0.5))
    assert np.array_equal(image.shrink(torch.tensor(given[None]).float(), torch)[0], small.ravel())


def test_a_shift_moves_every_step_of_a_row_alike_and_by_at_most_its_share():
    pixels = np.zeros((200, 2, 16, 16, 1), np.uint8)
    pixels[:, :, 8, 8] = 255
    image, random = ImagePart(shape=(16, 16)), np.random.default_rng(0)
    moved = shifted(pixels.reshape(200, 2, -1), [image], 0.125, random)
    assert np.array_equal(moved[:, 0], moved[:, 1])
    places = {divmod(int(place), 16) for place in moved[:, 0].argmax(1)}
    assert places == {(row, column) for row in range(6, 11) for column in range(6, 11)}
