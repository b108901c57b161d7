import json
import os
import shutil
from itertools import count

import pytest
from support.contest import Contest
from support.s3 import bucket, s3_server  # noqa: F401

from rlpipe.errors import InputError, StoreError
from rlpipe.stages.promote import promote
from rlpipe.store.documents import checksum
from rlpipe.store.registry import needed_artifacts


@pytest.fixture
def contest(tmp_path):
    return Contest(tmp_path / "contest")


@pytest.fixture
def three(contest):
    for gain in (0.3, 1, 4):
        contest.judge(gain)
    return contest


def pointer(contest):
    return json.loads(contest.run().store.read("follow/champion.json"))


def test_rollback_walks_back_past_rolled_back_versions(three):
    registry = three.registry
    assert registry.rollback(why="it shakes").reason.endswith("of version 3: it shakes.")
    assert three.judge(20).version == 4
    assert [registry.rollback().champion for _ in range(2)] == [2, 1]
    assert pointer(three)["checksums"]["policy"] == three.policy(0.3).content
    with pytest.raises(InputError, match="no earlier version"):
        registry.rollback()


def test_a_rollback_can_be_undone_by_naming_the_version(three):
    registry = three.registry
    registry.rollback(to=1)
    registry.rollback(to=3)
    registry.rollback(to=3)
    ledger = registry.read()
    assert [entry.champion for entry in ledger.history] == [1, 2, 3, 1, 3]
    assert not any(version.rolled_back for version in ledger.versions)


def test_falling_back_ends_at_the_baseline_and_a_new_champion_can_follow(three):
    registry = three.registry
    assert [registry.fall_back().champion for _ in range(4)] == [2, 1, None, None]
    assert len(registry.read().history) == 6
    assert three.judge(0.5).version == pointer(three)["version"] == 4


@pytest.mark.parametrize("number", [0, -1, 4])
def test_an_unknown_version_is_named(three, number):
    with pytest.raises(InputError, match=f"no version {number}: its latest is 3"):
        three.registry.rollback(to=number)


HARMS = {
    "deleted": lambda file: file.unlink(),
    "folder deleted": lambda file: shutil.rmtree(file.parent),
    "emptied": lambda file: file.write_bytes(b""),
    "altered": lambda file: file.write_text(file.read_text().replace("rollout", "fqe")),
}


@pytest.mark.parametrize("harm", HARMS)
def test_a_lost_registry_is_never_a_first_promotion(contest, harm):
    contest.judge(4)
    validation = contest.validate(0.1)
    HARMS[harm](contest.folder / "runs/follow/registry.json")
    for attempt in (
        lambda: contest.validate(0.2),
        lambda: promote(contest.run(), validation),
        lambda: needed_artifacts(contest.run().store),
    ):
        with pytest.raises(StoreError, match=r"registry\.json is (missing|damaged).*Restore"):
            attempt()

    (contest.folder / "runs/follow").mkdir(exist_ok=True)
    runs = contest.folder / "runs"
    shutil.copy(runs / "_registries/follow.json", runs / "follow/registry.json")
    assert contest.judge(0.2).version == pointer(contest)["version"] == 1


def test_a_damaged_champion_is_set_aside_and_restored_from_its_artifact(contest, caplog):
    contest.judge(1)
    contest.registry.champion().policy.write_bytes(b"scratched")
    assert checksum(contest.registry.champion().policy) == contest.policy(1).content
    assert "set aside" in caplog.text


def test_a_champion_beyond_repair_is_an_error_and_can_be_rolled_back(three):
    for file in (three.registry.champion().policy, three.policy(4).path):
        file.write_bytes(b"scratched")
    with pytest.raises(StoreError, match=r"Version 3 .* cannot be rebuilt"):
        three.judge(20)
    assert three.registry.rollback().champion == 2


def test_gc_is_told_where_each_version_came_from(contest):
    promoted, refused = contest.judge(1), contest.judge(0.1)
    assert not refused.promoted
    assert needed_artifacts(contest.run().store) == {
        contest.dataset().reference,
        contest.policy(1).origin,
        promoted.validation.artifact.reference,
    }


class Crash(BaseException):
    pass


def outcome(contest):
    timeless = {"__all__": {"at"}}
    ledger = contest.registry.read().model_dump(exclude={"versions": timeless, "history": timeless})
    return ledger, pointer(contest)


def assert_servable(folder):
    if (folder / "champion.json").exists():
        named = json.loads((folder / "champion.json").read_text())
        assert {kind: checksum(folder / file) for kind, file in named["files"].items()} == (
            named["checksums"]
        )


def test_a_crash_before_any_rename_recovers_to_the_unbroken_registry(tmp_path, monkeypatch):
    start = Contest(tmp_path / "start")
    start.validate(1)
    steps = [
        lambda contest: contest.judge(1, "export.onnx=true"),
        lambda contest: contest.judge(4, "export.onnx=true"),
        lambda contest: contest.registry.rollback(),
        lambda contest: contest.registry.rollback("baseline"),
    ]
    replace = os.replace

    def live(name, fatal):
        shutil.copytree(start.folder, tmp_path / name)
        contest, calls = Contest(tmp_path / name), count()

        def fragile(source, target):
            if next(calls) == fatal:
                raise Crash
            replace(source, target)

        monkeypatch.setattr(os, "replace", fragile)
        for step in steps:
            try:
                step(contest)
            except Crash:
                assert_servable(contest.folder / "runs/follow")
                step(contest)
        return outcome(contest), next(calls)

    unbroken, renames = live("unbroken", None)
    assert renames >= 14
    for fatal in range(renames):
        assert live(str(fatal), fatal)[0] == unbroken, fatal


def test_a_bucket_keeps_the_same_registry(tmp_path, bucket):  # noqa: F811
    contest = Contest(tmp_path, store=bucket)
    assert [contest.judge(gain).version for gain in (1, 4, 0.1)] == [1, 2, 2]
    contest.registry.rollback()
    assert pointer(contest)["version"] == 1
    assert checksum(contest.registry.champion().policy) == contest.policy(1).content
    store, key = contest.run().store, "follow/" + pointer(contest)["files"]["policy"]
    store.write(key, b"scratched")
    contest.registry.repair()
    assert store.read(key) == contest.policy(1).path.read_bytes()
    store.delete("follow/registry.json")
    with pytest.raises(StoreError, match="is missing"):
        contest.judge(20)
