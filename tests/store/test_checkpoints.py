import tempfile

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.stores import DAMAGES, flip_a_bit

from rlpipe.errors import StoreError
from rlpipe.store.checkpoints import STATES_KEPT, Checkpoints, Saved
from rlpipe.store.documents import NewerFormatError
from rlpipe.store.store import open_store


@pytest.fixture
def store(tmp_path):
    return open_store(str(tmp_path))


def chunk(step):
    return b"frames\n%04d" % step


def save_steps(store, steps):
    checkpoints = Checkpoints(store, "work")
    for step in steps:
        checkpoints.save(step, b"state\n%04d" % step, chunk(step))


def saved_at(step):
    return Saved(step, b"state\n%04d" % step, [chunk(n) for n in range(1, step + 1)])


@given(st.lists(st.tuples(st.integers(0, 2), st.binary(), st.binary(), st.booleans()), max_size=7))
def test_the_latest_is_the_last_saved_with_every_frame_across_restarts(saves):
    with tempfile.TemporaryDirectory() as folder:
        store = open_store(folder)
        checkpoints, expected, step, chunks = Checkpoints(store, "work"), None, 0, []
        for advance, state, frames, restart in saves:
            if restart:
                checkpoints = Checkpoints(store, "work")
            step += advance
            checkpoints.save(step, state, frames)
            chunks += [frames] if frames else []
            expected = Saved(step, state, chunks)
        assert Checkpoints(store, "work").latest() == expected
        assert len(store.keys("work/states")) == min(len(saves), STATES_KEPT)


def test_a_late_save_does_no_more_than_an_early_one(store, monkeypatch):
    checkpoints, work = Checkpoints(store, "work"), []
    for name in ("read", "write", "delete", "entries"):

        def counted(key, *content, name=name, real=getattr(store.backend, name)):  # noqa: B008
            work[-1].append((name, *map(len, content)))
            return real(key, *content)

        monkeypatch.setattr(store.backend, name, counted)
    for step in range(100, 199):
        work.append([])
        checkpoints.save(step, b"state", chunk(step))
    assert [call[0] for call in work[-1]] == ["write", "write", "delete"]
    assert work[-1] == work[10]


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("kind", ["states", "frames"])
def test_damage_falls_back_to_the_checkpoint_before_and_goes_on(store, damage, kind, caplog):
    save_steps(store, range(1, 6))
    key = store.keys(f"work/{kind}")[-1]
    damage(store, key)
    was_there = store.read(key) is not None
    assert Checkpoints(store, "work").latest() == saved_at(4)
    if was_there:
        assert store.describe(key) in caplog.text
        assert "set aside in" in caplog.text
    save_steps(store, [5, 6])
    assert Checkpoints(store, "work").latest() == saved_at(6)


def test_with_no_whole_checkpoint_every_frame_is_set_aside(store, caplog):
    save_steps(store, range(1, 6))
    flip_a_bit(store, store.keys("work/frames")[0])
    assert Checkpoints(store, "work").latest() is None
    assert "starts again" in caplog.text
    kept = b"".join(store.read(key) for key in store.keys("_aside"))
    assert all(chunk(step) in kept for step in range(2, 6))
    assert store.keys("work") == []


def test_one_chunk_cannot_stand_in_for_another(store):
    save_steps(store, range(1, 4))
    first, _, last = store.keys("work/frames")
    store.write(last, store.read(first))
    assert Checkpoints(store, "work").latest() == saved_at(2)


def test_a_save_that_failed_can_be_made_again(store, monkeypatch):
    checkpoints, write = Checkpoints(store, "work"), store.backend.write

    def no_states(key, content):
        if "/states/" in key:
            raise StoreError("full")
        write(key, content)

    with monkeypatch.context() as patch:
        patch.setattr(store.backend, "write", no_states)
        with pytest.raises(StoreError):
            checkpoints.save(1, saved_at(1).state, chunk(1))
    checkpoints.save(1, saved_at(1).state, chunk(1))
    assert Checkpoints(store, "work").latest() == saved_at(1)


def test_a_newer_checkpoint_is_refused_and_left_alone(store):
    save_steps(store, [1, 2])
    key = store.keys("work/states")[-1]
    store.write(key, store.read(key).replace(b'"format": 1', b'"format": 2'))
    with pytest.raises(NewerFormatError, match=key):
        Checkpoints(store, "work").latest()
    assert store.keys("_aside") == []
