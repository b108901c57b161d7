import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.training import Toy
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.data.replay_buffers.offline_to_online import OfflineToOnlineReplayBuffer

from rlpipe.config.algorithms import FinetuneSAC
from rlpipe.config.control import NetworkSettings
from rlpipe.data.dataset import Dataset, Layout, write_dataset
from rlpipe.policy.header import Header, Scaling
from rlpipe.policy.scaler import Scaler
from rlpipe.spaces.action import Action
from rlpipe.spaces.specs import ObservationSpec, Spaces
from rlpipe.training.experience.batch import BatchBuilder
from rlpipe.training.experience.replay import LogReplay, returns_to_go, smoothed
from rlpipe.training.schedules import offline_share

SPACES = Spaces(
    observation=ObservationSpec.vector(1),
    action=Action.box((-1,), (1,)),
)
LAYOUT = Layout.of(SPACES)
SCALING = Scaling(observation_mean=[0], observation_std=[1], reward_scale=2)
SCALER = Scaler(
    Header(algorithm="iql", spaces=SPACES, network=NetworkSettings(), scaling=SCALING, gamma=0.5)
)
EPISODES = st.lists(st.tuples(st.integers(1, 6), st.booleans()), min_size=1, max_size=5)


def table_of(episodes, offset=0):
    """Step t of episode e has observation 100 e + t, and minus that as its reward."""
    rows = []
    for number, (length, terminated) in enumerate(episodes, offset):
        for step in range(length):
            at, last = 100 * number + step, step == length - 1
            rows.append([at, at + 1, 0, -at, last and terminated, last])
    return np.array(rows, np.float32)


@given(EPISODES, st.integers(1, 5), st.integers(1, 3), st.integers(0, 3))
def test_n_steps_never_cross_an_episodes_end_or_the_tables(episodes, n_step, copies, unwritten):
    runs = [table_of(episodes, 10 * copy) for copy in range(copies)]
    table = np.stack(runs, 1).reshape(-1, LAYOUT.width)
    table = table[: max(len(table) - unwritten, 1)]
    gather = BatchBuilder(LAYOUT, SCALER, 0.5, n_step)
    batch = gather(torch.from_numpy(table), torch.arange(len(table)), copies)
    for row in range(len(table)):
        reward, discount = 0.0, 1.0
        for step in table[row::copies][:n_step]:
            reward += discount * 2 * step[LAYOUT.reward]
            discount *= 0.5 * (1 - step[LAYOUT.terminated])
            if step[LAYOUT.last]:
                break
        found = batch.reward[row], batch.discount[row], batch.next_observation[row, 0]
        assert [value.item() for value in found] == pytest.approx([reward, discount, step[1]])


def test_held_out_episodes_are_never_drawn_and_all_others_are(tmp_path):
    write_dataset(tmp_path, SPACES, table_of([(3 + e % 4, False) for e in range(40)]))
    dataset = Dataset(tmp_path)
    gather, cpu = BatchBuilder(LAYOUT, SCALER, 0.5, 1), torch.device("cpu")
    replay = LogReplay(dataset, gather, seed=0, device=cpu, holdout=0.3)
    drawn = set(replay.block(0, 12_800).observation[:, 0].tolist())
    allowed = dataset.table[dataset.rows_of(~dataset.held_out(0.3)), 0]
    assert len(allowed) < len(dataset.table)
    assert drawn == set(allowed.tolist())


def test_returns_to_go_assume_the_worst_after_a_time_limit(tmp_path):
    write_dataset(tmp_path, SPACES, table_of([(3, True), (2, False)]))
    assert returns_to_go(Dataset(tmp_path), 0.5).tolist() == [-1, -2, -2, -201, -202]


def logged_rows_in_each_batch(folder, **finetune):
    """The environment pays a bonus that the log lacks, which tells their rows apart."""
    env = {"kwargs": {"bonus": 100}}
    toy = Toy(folder, env=env, pretrain=None, finetune={"frames": 60, "n_step": 1, **finetune})
    counts = {}
    with toy.trainer("finetune") as trainer:

        def count(batch):
            assert len(batch) == 32
            counts[trainer.collected_frames] = int((batch["reward"] <= 0).sum())

        trainer.register_op("process_optim_batch", count)
        trainer.train()
    assert list(counts) == list(range(1, 61))
    return counts


def test_the_logs_share_of_real_batches_is_annealed_as_torchrl_does_it(tmp_path):
    def rows(logged):
        return TensorDict(logged=torch.full((5,), logged), batch_size=[5])

    log = ReplayBuffer(storage=LazyTensorStorage(5))
    log.extend(rows(1))
    oracle = OfflineToOnlineReplayBuffer(log, online_capacity=5, offline_fraction=0.75)
    oracle.extend(rows(0))
    counts = logged_rows_in_each_batch(tmp_path, offline_fraction=0.75, anneal_frames=48)
    for frames, count in counts.items():
        oracle.anneal(frames, 48)
        assert count == oracle.sample(32)["logged"].sum()
    assert (counts[1], counts[24], counts[48]) == (24, 12, 0)


@pytest.mark.parametrize("share", [0, 1])
def test_shares_of_exactly_zero_and_one(tmp_path, share):
    counts = logged_rows_in_each_batch(tmp_path, offline_fraction=share, anneal="constant")
    assert set(counts.values()) == {32 * share}


def test_a_cosine_anneal_between_two_shares():
    settings = FinetuneSAC(
        anneal="cosine", offline_fraction=1, final_offline_fraction=0.2, anneal_frames=300
    )
    shares = [offline_share(settings, frames) for frames in (0, 100, 150, 300, 900)]
    assert shares == pytest.approx([1, 0.8, 0.6, 0.2, 0.2])


def test_logged_and_collected_steps_are_scaled_alike(tmp_path):
    toy = Toy(tmp_path / "first", pretrain=None, finetune={"frames": 10, "offline_fraction": 0})
    frames = toy.finetune().artifact.path / "frames"
    again = Toy(tmp_path / "second", data={"path": str(frames)}, pretrain=None)
    with again.trainer("finetune") as trainer:
        trainer.collector.replay.extend(np.array(again.dataset.table))
        batch = trainer._sample(0, 0)
    logged, collected = torch.column_stack(batch[:5]).split(16)
    assert {tuple(row) for row in logged.tolist()} & {tuple(row) for row in collected.tolist()}
    assert batch.action.abs().max() <= 1


def test_smoothing_stays_within_an_episode(tmp_path):
    table = table_of([(3, False), (2, True)])
    table[:, LAYOUT.action] = np.float32([[0], [0.3], [0.9], [-0.3], [-0.6]])
    write_dataset(tmp_path, SPACES, table)
    actions = smoothed(Dataset(tmp_path), 3)[:, LAYOUT.action].ravel()
    assert actions == pytest.approx([0.4, 0.7, 0.9, -0.5, -0.6])
