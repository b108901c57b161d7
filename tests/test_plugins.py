"""Which module a name in a pipeline file stands for."""

import sys

import pytest

from rlpipe.config.base import Settings
from rlpipe.errors import InputError
from rlpipe.plugins import import_named, source_digest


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


def test_a_module_counts_with_what_it_imports_from_its_folder(tmp_path):
    settings = folder_with(tmp_path, 1)
    (tmp_path / "tank_parts").mkdir()
    files = {
        "tank_params.py": "def cost():\n    import json, tank_parts.pump",
        "tank_parts/__init__.py": "",
        "tank_parts/pump.py": "from . import motor",
        "tank_parts/motor.py": "import tank_sim",
        "tank_parts/unused.py": "",
        "plots.py": "import tank_sim",
    }

    def digest_with_an_edit_of(edited):
        for name, source in files.items():
            (tmp_path / name).write_text(source + "\nGAIN = 2" * (name == edited))
        return source_digest("tank_sim:COST", "env", settings)

    unedited = digest_with_an_edit_of(None)
    idle = [name for name in files if digest_with_an_edit_of(name) == unedited]
    assert idle == ["tank_parts/unused.py", "plots.py"]
