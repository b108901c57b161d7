import h5py
import numpy as np
import pytest
from support.toy import HIGH, LOW, doors_pipeline, random_steps, tiny_pipeline
from support.training import Toy, stop_at

from rlpipe.config.algorithms import AutoSettings
from rlpipe.config.control import ControlPipeline
from rlpipe.errors import InputError, StoppedError
from rlpipe.policy.header import Header, read_header
from rlpipe.stages import finetune
from rlpipe.training.choice import choose


def chosen(toy, stage, start=None):
    return choose(getattr(toy.settings, stage), toy.settings, toy.dataset, start)


def toy_with(folder, episodes=100, change=lambda steps: None, **sections):
    steps = {name: column.copy() for name, column in random_steps(episodes, 0).items()}
    change(steps)
    with h5py.File(folder / "log.hdf5", "w") as file:
        file.update(steps)
    return Toy(folder, recipe="auto", **sections)


def failing(steps):
    steps["terminals"], steps["timeouts"] = steps["timeouts"], steps["terminals"]


def slow(steps):
    wave = 0.5 + 0.4 * np.sin(np.arange(len(steps["actions"])) / 20)
    steps["actions"] = np.float32(LOW + wave[:, None] * (HIGH - LOW))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, ("auto", "auto", 128)),
        ({"finetune": {"frames": 10, "guard": None}}, ("auto", "auto", 128)),
        ({"finetune": {"alpha": 0.1}}, ("auto", "sac", 128)),
        ({"pretrain": {"expectile": 0.8}}, ("iql", "auto", 256)),
        ({"pretrain": {"algorithm": "cql"}}, ("cql", "auto", 256)),
        ({"recipe": "guarded"}, ("iql", "sac", 256)),
    ],
)
def test_a_file_gets_auto_unless_it_asks_for_an_algorithm(given, expected):
    settings = ControlPipeline(name="a", env="Pendulum-v1", data={"path": "log"}, **given)
    found = settings.pretrain.algorithm, settings.finetune.algorithm, settings.network.hidden[0]
    assert found == expected
    assert ControlPipeline(**settings.as_json()).as_json() == settings.as_json()


@pytest.mark.parametrize(
    ("change", "curve", "algorithm", "refined", "why"),
    [
        (lambda steps: None, 0, "iql", True, "no logged episode ends in a failure"),
        (failing, 1, "iql", True, "as far as the curve shows"),
        (failing, 2, "iql", False, "no curve checks it"),
        (failing, 0, "iql", False, "episodes can fail"),
        (slow, 100, "bc", False, "smooth actions"),
    ],
)
def test_the_log_decides_and_what_is_chosen_is_part_of_no_identity(
    tmp_path, change, curve, algorithm, refined, why
):
    toy = toy_with(tmp_path, change=change, pretrain={"steps": 2, "eval_interval": curve})
    section, reason = chosen(toy, "pretrain")
    assert (section.algorithm, getattr(section, "deviation", 0) > 0) == (algorithm, refined)
    assert why in reason
    for stage, start in (("pretrain", None), ("finetune", toy.pretrain().checkpoint.path)):
        given, made = getattr(toy.settings, stage).as_json(), chosen(toy, stage, start)[0].as_json()
        assert {key for key in given if given[key] != made[key]} == {"algorithm"}


@pytest.mark.parametrize(
    ("change", "guard", "careful"),
    [(failing, {"radius": 0.1}, True), (failing, {"can_fail": False}, False), (slow, {}, None)],
)
def test_a_given_guard_still_takes_care_where_episodes_can_fail(tmp_path, change, guard, careful):
    toy = toy_with(tmp_path, change=change, pretrain={"steps": 2}, finetune={"guard": guard})
    made = chosen(toy, "finetune", toy.pretrain().checkpoint.path).section.guard
    assert (made.can_fail, made.radius) == (careful, guard.get("radius", 0.05))


def test_a_given_setting_holds_even_at_its_default(tmp_path):
    usual, given = toy_with(tmp_path), toy_with(tmp_path, finetune={"updates_per_frame": 1})
    start = usual.pretrain().checkpoint
    rates = [chosen(toy, "finetune", start.path)[0].updates_per_frame for toy in (usual, given)]
    assert rates == [2, 1]
    assert "updates_per_frame" in AutoSettings.chosen
    recipes = [finetune.recipe(toy.run, toy.artifact, start) for toy in (usual, given)]
    assert recipes[0].identity != recipes[1].identity


def test_choices_get_iql_and_sac(tmp_path):
    toy = Toy(tmp_path, pipeline=doors_pipeline, recipe="auto", pretrain={"steps": 2})
    assert toy.finetune().choice == "SAC, since the action has choices"
    assert read_header(toy.pretrain().policy, Header).algorithm == "iql"
    with pytest.raises(InputError, match="deviation needs a continuous action"):
        Toy(tmp_path, pipeline=doors_pipeline, pretrain={"deviation": 1}).pretrain()


def test_refinement_beats_weighted_cloning_and_fine_tuning_adds_to_it(tmp_path):
    sections = {"network": {"hidden": [64]}, "pretrain": {"steps": 1000, "eval_episodes": 10}}
    sections["finetune"] = {"frames": 1500, "critic_warmup": 50, "average_rate": 0.05}
    auto = toy_with(tmp_path, **sections)
    sections["pretrain"] |= {"beta": 1}
    plain = toy_with(tmp_path, **sections)
    cloned, refined = (toy.score(toy.pretrain().policy) for toy in (plain, auto))
    assert cloned < refined < auto.score(auto.finetune().policy)


def test_refinement_resumes_exactly(tmp_path):
    sections = {"recipe": "auto", "network": {"hidden": [64]}, "pretrain": {"steps": 200}}
    broken = Toy(tmp_path / "broken", stop_at(160), tiny_pipeline, **sections)
    with pytest.raises(StoppedError):
        broken.pretrain()
    unbroken = Toy(tmp_path / "unbroken", **sections).pretrain()
    assert broken.pretrain().artifact.manifest.files == unbroken.artifact.manifest.files
