import json
from typing import Annotated, Literal

import fsspec
import hypothesis
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from pydantic import Field, ValidationError
from rlpipe.flows.parameters import resolve

from rlpipe.config import schema
from rlpipe.config.base import Settings
from rlpipe.config.control import ControlPipeline
from rlpipe.config.document import MAX_BYTES, dotted, parse
from rlpipe.config.explain import explain
from rlpipe.config.load import load_pipeline
from rlpipe.errors import InputError

BASE = "name: pump\nenv: Pendulum-v1\ndata:\n  path: café.csv\n"


@pytest.fixture
def load(tmp_path):
    def write_and_load(content, *overrides, untrusted=()):
        file = tmp_path / "pipeline.yaml"
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        _, given = resolve(str(file), untrusted, deployed=True)
        return load_pipeline(file, [*overrides, *given])

    return write_and_load


@pytest.fixture
def refusal(load):
    def message(*arguments, **options):
        with pytest.raises(InputError) as caught:
            load(*arguments, **options)
        return str(caught.value)

    return message


@pytest.mark.parametrize(
    "saved",
    [
        *(BASE.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")),
        BASE.replace("\n", "\r\n"),
        BASE.replace("\n", "\r"),
        BASE.replace("  ", "\t"),
        BASE.replace(": ", ":\t").replace("\n", "\t# note\n"),
        BASE.replace(" ", "\u00a0"),
        f"---\n{BASE}network:\n  # hidden: [8]\n",
    ],
)
def test_a_file_is_read_as_editors_save_it(load, saved):
    assert load(saved).as_json() == load(BASE).as_json()


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("3e-4", 0.0003),
        ("20_000", 20000),
        ("1E5", 1e5),
        (".5", 0.5),
        ("010", 10),
        ("12:30", "12:30"),
        ("2024-01-31", "2024-01-31"),
        ("'3e-4'", "3e-4"),
        ('"a,\tb"', "a,\tb"),
        ("no", False),
    ],
)
def test_values_mean_what_was_typed_in_a_file_and_in_an_override(load, typed, meant):
    text = BASE.replace("Pendulum-v1", f"\n  id: A-v0\n  kwargs:\n    x: {typed}")
    for settings in (load(text), load(BASE, f"env.kwargs.x={typed}")):
        assert settings.env.kwargs == {"x": meant}
        assert type(settings.env.kwargs["x"]) is type(meant)


def test_text_that_looks_like_a_number_stays_as_typed(load):
    settings = load("name: 1.10\ndata: {path: [007, on]}")
    assert (settings.name, settings.data.path) == ("1.10", ["007", "on"])


@pytest.mark.parametrize(
    ("added", "said"),
    [
        ("pretrian: {}", "pretrian (line 5): unknown key. Did you mean `pretrain`"),
        (
            "pretrain:\n  stpes: 5",
            "pretrain.stpes (line 6): unknown key. Did you mean `pretrain.st",
        ),
        ("frames: 5", "`finetune.frames`"),
        ("pretrain.steps: 5", "as nested sections"),
        ("pretrain: {algorithm: IQL}", "Did you mean `iql`"),
        ("pretrain: {steps: true}", "pretrain.steps (line 5): should be a number"),
        ("pretrain: {steps: 20,000}", "A comma ends a value"),
        ("gamma: 0,99", "Write numbers as"),
        ("gamma: .nan", "gamma (line 5): should be a finite number"),
        ("network: {hidden: [8, 0]}", "network.hidden[1] (line 5): should be greater than 0"),
        ("finetune: None", "Write `null`"),
        ("runtime: {threads: many}", "should be 'auto' or a whole number, not \"many\""),
        ("name: other", "line 5: `name` is given twice, first at line 1"),
        ("gate:\n\tmin_return: 0", "line 6 is indented with a tab"),
        ("store: *.d", "in quotes"),
        ('store: "C:\\work"', "Windows path"),
        ("store: !!python/name:os.getcwd ''", "is not allowed"),
        ("---\nname: b", "holds one pipeline"),
        ("x: &x [*x]", "levels deep"),
        pytest.param("x: " + "[" * 5000, "levels deep", id="deep"),
        pytest.param("#" * MAX_BYTES, "256 KiB", id="large"),
        ("\0\0", "not a text file"),
    ],
)
def test_a_mistake_is_named_with_its_way_out(refusal, added, said):
    assert said in refusal(BASE + added)


def test_every_mistake_is_named_at_once(refusal):
    lines = refusal("nmae: a\nseed: -1\ndata: {path: a}").splitlines()[1:]
    assert sorted(line.split()[0] for line in lines) == ["name:", "nmae", "seed"]


def test_aliases_merge_but_cannot_multiply_without_limit(load, refusal):
    shared = "pretrain: &both {batch_size: 7, eval_interval: 3}\n"
    finetune = load(BASE + shared + "finetune: {eval_interval: 0, <<: *both}").finetune
    assert (finetune.batch_size, finetune.eval_interval) == (7, 0)
    levels = [f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]" for n in range(12)]
    assert "counting aliases" in refusal("\n".join(["a0: &a0 1", *levels]))


def test_a_misspelling_of_any_key_finds_that_key(refusal):
    for path in {path for path in schema.all_paths(ControlPipeline) if len(path) == 2}:
        message = refusal(BASE, f"{dotted(path)}{path[-1][-1]}=1")
        assert "unknown key" in message
        if path[0] not in (
            "pretrain",
            "rehearse",
            "finetune",
        ):  # There it depends on the algorithm.
            assert f"`{dotted(path)}`" in message


def test_a_union_explains_the_keys_of_its_members():
    class Slow(Settings):
        kind: Literal["slow"]
        patience: int = 1

    class Fast(Settings):
        kind: Literal["fast"]
        haste: int = 1

    class Root(Settings):
        mode: Annotated[Slow | Fast, Field(discriminator="kind")] | None = None

    def said(text):
        document = parse(text, "file")
        with pytest.raises(ValidationError) as caught:
            Root.model_validate(document.value)
        (line,) = explain(caught.value.errors(), document, Root)
        return line

    assert said("mode: {kind: slow, haste: 2}").endswith("applies only with `kind: fast`.")
    assert said("mode: {kind: fast, hast: 2}").endswith("Did you mean `mode.haste`?")
    assert said("mode: {kind: fast, haste: x}").startswith("mode.haste (line 1): should be a whole")
    assert said("mode: {kind: fats}").endswith('slow, fast, not "fats". Did you mean `fast`?')


def test_overrides_reach_into_a_named_environment_and_a_null_section(load):
    settings = load(BASE + "finetune: null", "env.kwargs.g=9", "finetune.frames=2e3", "seed = 4")
    assert (settings.env.id, settings.env.kwargs) == ("Pendulum-v1", {"g": 9})
    assert (settings.finetune.frames, settings.seed) == (2000, 4)
    assert load(BASE, "data.path=*.csv").data.path == "*.csv"
    assert load(BASE, "finetune=null").finetune is None


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("seed", "dotted.key=value"),
        ("a..b=1", "dotted.key=value"),
        ("name.first=a", "not a section"),
        ("seed=[1", "not valid YAML"),
        ("sed=1", "sed (set by sed=1): unknown key. Did you mean `seed`"),
    ],
)
def test_a_wrong_override_is_named(refusal, override, said):
    assert said in refusal(BASE, override)


@pytest.mark.parametrize(
    "override",
    [
        "env=os:Env",
        "env.kwargs.g=1",
        "store=elsewhere",
        "name=other",
        "data.path=a.csv",
        "finetune.from=a.safetensors",
        "finetune.from=123",
        "finetune={from: a.safetensors}",
        "finetune={<<: {from: a.safetensors}}",
        "validation.scenarios={windy: {g: 1}}",
        "network.factory=os:getcwd",
        "network={factory: os:getcwd}",
        "pretrain.hooks=[{hook: custom, class: os:getcwd}]",
        "finetune={hooks: [{hook: custom, class: os:getcwd}]}",
        "loggers.mlflow={}",
        "gate={}",
        "sweep.grid={env: [os:Env]}",
    ],
)
def test_a_deployments_caller_cannot_name_code_or_files(refusal, override):
    assert "A deployment's overrides cannot set" in refusal(BASE, untrusted=[override])


def test_no_setting_that_takes_free_text_is_open_to_a_deployments_caller(refusal):
    for path in set(schema.all_paths(ControlPipeline)) - {("runtime", "device")}:
        if {str, list[str], tuple[str, ...]} & set(schema.types_at(ControlPipeline, path)):
            assert "cannot set" in refusal(BASE, untrusted=[f"{dotted(path)}=os:getcwd"])


def test_a_deployments_caller_can_change_training(load, refusal):
    given = ["seed=1", "pretrain={algorithm: cql}", "network.hidden=[8]", "finetune.from=champion"]
    assert load(BASE, untrusted=given) == load(BASE, *given) != load(BASE)
    assert "Did you mean `pretrain.steps`" in refusal(BASE, untrusted=["pretrain.step=1"])


def test_relative_paths_start_at_the_files_folder_or_url(tmp_path):
    (tmp_path / "pipeline.yaml").write_text(BASE)
    assert load_pipeline(tmp_path).data.resolve("a.csv") == str(tmp_path / "a.csv")
    with fsspec.open("memory://team/pump/pipeline.yaml", "wb") as file:
        file.write(BASE.encode())
    settings = load_pipeline("memory://team/pump/pipeline.yaml")
    assert settings.data.resolve("../a.csv") == "memory://team/a.csv"


@pytest.mark.parametrize("location", ["absent.yaml", "memory://absent.yaml", "nothing://a.yaml"])
def test_a_file_that_is_not_there_is_named(location):
    with pytest.raises(InputError, match=location):
        load_pipeline(location)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | st.text("ab 1-:#,é"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab1.", min_size=1), inner),
    max_leaves=8,
)


@given(VALUES)
def test_what_yaml_and_json_libraries_write_reads_back(value):
    assert parse(json.dumps(value), "file").value == value
    assert parse(yaml.safe_dump(value), "file").value == value


KEYS = sorted({path for path in schema.all_paths(ControlPipeline) if len(path) <= 2})


def assert_taken_or_explained(path, value):
    try:
        load_pipeline(yaml.safe_load(BASE), [f"{dotted(path)}={json.dumps(value)}"])
    except InputError as error:
        assert path[0] in str(error).split("\n", 1)[1]  # noqa: PT017


@pytest.mark.parametrize("value", [None, True, -1, 0.5, "a", [], [{}], {"a": [1]}], ids=repr)
def test_each_kind_of_value_at_every_key_is_taken_or_explained(value):
    for path in KEYS:
        assert_taken_or_explained(path, value)


@hypothesis.settings(max_examples=150)
@given(st.sampled_from(KEYS), VALUES)
def test_any_value_at_any_key_is_taken_or_explained(path, value):
    assert_taken_or_explained(path, value)


def test_an_empty_file_is_named(tmp_path):
    (tmp_path / "pipeline.yaml").touch()
    with pytest.raises(InputError, match="is not a pipeline file"):
        load_pipeline(tmp_path / "pipeline.yaml")
