"""Which module a name in a pipeline file stands for."""

import sys

import pytest

from rlpipe.config.base import Settings
from rlpipe.errors import InputError
from rlpipe.plugins import import_named


def folder_with(folder, cost):
    folder.mkdir(exist_ok=True)
    (folder / "tank_sim.py").write_text("from tank_params import COST")
    (folder / "tank_params.py").write_text(f"COST = {cost}")
    return Settings.model_validate({}, context={"folder": str(folder)})


@pytest.mark.parametrize("first_is_the_scripts", [False, True])
def test_each_pipeline_gets_its_own_helper_modules(tmp_path, monkeypatch, first_is_the_scripts):
    first, second = folder_with(tmp_path, 1), folder_with(tmp_path / "other", 100)
    if first_is_the_scripts:
        monkeypatch.syspath_prepend(tmp_path)
    costs = [import_named("tank_sim:COST", "env", each) for each in (second, first, second, first)]
    assert costs == [100, 1, 100, 1]
    assert import_named("tank_sim:COST", "env", folder_with(tmp_path, 2)) == 2


def test_another_pipelines_module_is_not_found(tmp_path):
    assert import_named("tank_sim:COST", "env", folder_with(tmp_path / "first", 1)) == 1
    empty = Settings.model_validate({}, context={"folder": str(tmp_path)})
    with pytest.raises(InputError, match="cannot import tank_sim"):
        import_named("tank_sim:COST", "env", empty)


def test_an_installed_module_comes_first(tmp_path, monkeypatch):
    settings = folder_with(tmp_path, 1)
    (tmp_path / "colorsys.py").write_text("ONE_THIRD = 0")
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    assert import_named("colorsys:ONE_THIRD", "env", settings) == 1 / 3
