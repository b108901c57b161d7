import gzip
import json
import shutil
from pathlib import Path

import pytest
from rlpipe.flows.parameters import resolve
from safetensors.torch import load_file, save_file
from support.cli import rlpipe
from support.words import lines, words_pipeline

from rlpipe import InputError, load_policy
from rlpipe.config.load import load_pipeline
from rlpipe.language.corpus import Line, read_corpus
from rlpipe.language.header import LanguageHeader
from rlpipe.policy.header import read_header


def write(folder, *rows):
    (folder / "log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def corpus(file, *options):
    return read_corpus(file.parent / rlpipe("ingest", file, "--json", *options).json["path"])


def test_lines_keep_their_text_and_get_their_rewards(tmp_path):
    file = words_pipeline(tmp_path)
    write(
        tmp_path,
        {"Question": "a\u2028é\n", "Completion": " red", "answer": "red"},
        {"prompt": "b", "response": "", "score": "0.5", "answer": "red"},
        {"prompt": "c", "answer": "blue"},
    )
    expected = [
        Line("a\u2028é\n", {"answer": "red"}, " red", 1.0),
        Line("b", {"answer": "red"}, "", 0.5),
        Line("c", {"answer": "blue"}),
    ]
    assert corpus(file) == expected
    summary = rlpipe("inspect", file, "--json").json
    assert (summary["episodes"], summary["mean_return"], summary["action"]) == (2, 0.75, "text")

    text = (tmp_path / "log.jsonl").read_text().replace("\n", "\r\n\r\n")
    for content in (text.encode("utf-8-sig"), text.encode("utf-16"), gzip.compress(text.encode())):
        (tmp_path / "log.jsonl").write_bytes(content)
        assert corpus(file) == expected


def test_a_second_key_that_could_be_the_prompt_is_reported(tmp_path):
    file = words_pipeline(tmp_path)
    write(tmp_path, {"instruction": "a", "input": "b", "answer": "c"})
    (finding,) = rlpipe("inspect", file, "--json").json["findings"]
    assert "read from 'instruction' alone, although 'input'" in finding["message"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "a"}, "no prompt as text, among 'text'"),
        ({"prompt": [{"role": "user"}]}, "no prompt as text"),
        ({"prompt": "a", "response": ["b"]}, "the response is not text"),
        ({"prompt": "a", "response": "b", "reward": "high"}, "'high' is not a finite number"),
        ({"prompt": "\ud83d"}, "surrogate"),
    ],
)
def test_a_bad_line_is_named_or_dropped(tmp_path, row, message):
    file = words_pipeline(tmp_path)
    write(tmp_path, next(lines()), row)
    outcome = rlpipe("run", file)
    assert outcome.status == 2
    assert "log.jsonl, line 2" in outcome.err
    assert message in outcome.err
    assert len(corpus(file, "--set=data.bad_rows=drop_rows")) == 1


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("env.reward=word_task:nothing", "cannot import word_task:nothing"),
        ("env.kwargs.other=1", "raised on the prompt 'red red'"),
        ("env.reward=builtins:slice", "should return a number"),
        ("env.max_new_tokens=15", "the model has room for 16"),
        ("network.model=./elsewhere", "is not a folder"),
        ("network.model=.", "has no safetensors weights"),
        ("validation.holdout=0.001", "at least 2 are needed"),
        ("data.path=word_task.py", "should be JSON lines"),
        ("finetune.group_size=5", "a multiple of `group_size`"),
        ("pretrain.n_step=2", "unknown key"),
        ("export.onnx=true", "no ONNX form"),
    ],
)
def test_wrong_input_is_refused_before_training(tmp_path, override, message):
    outcome = rlpipe("run", words_pipeline(tmp_path), "--set", override)
    assert (outcome.status, message in outcome.err) == (2, True), outcome.err
    assert not list(tmp_path.glob("runs/_artifacts/pretrain/*"))


def test_neither_a_model_nor_a_checkpoint_can_name_code(tmp_path):
    file, trace = words_pipeline(tmp_path), tmp_path / "ran"
    (tmp_path / "model/own.py").write_text(f"open({str(trace)!r}, 'w')")
    config = json.loads((tmp_path / "model/config.json").read_text())
    code = {"auto_map": {"AutoConfig": "own.A", "AutoModelForCausalLM": "own.B"}}
    code["_attn_implementation_internal"] = code["attn_implementation"] = "no such kernel"
    (tmp_path / "model/config.json").write_text(json.dumps(config | code))
    policy = rlpipe("pretrain", file, "--json").json["policy"]
    header = read_header(policy, LanguageHeader)

    def forged(changes):
        described = header.model_copy(update={"config": header.config | changes, "format": 1})
        save_file(load_file(policy), tmp_path / "forged", {"rlpipe": described.model_dump_json()})
        return load_policy(tmp_path / "forged")

    assert forged(code)("red") == load_policy(policy)("red")
    with pytest.raises(InputError, match="larger model than it holds"):
        forged({"vocab_size": 10**9})
    content = Path(policy).read_bytes()
    (tmp_path / "copy").write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(InputError, match="does not match its checksum"):
        load_policy(tmp_path / "copy")
    (tmp_path / "model/config.json").write_text(json.dumps(code | {"model_type": "own"}))
    assert "remote code is never run" in rlpipe("pretrain", file).err
    assert not trace.exists()
    with pytest.raises(InputError, match=r"cannot set `network\.model`"):
        load_pipeline(*resolve(str(file), ["network.model=someone/else"], deployed=True))


def test_a_model_counts_by_its_content_and_drawn_responses_join_a_retraining(tmp_path):
    sections = {"retrain": {"keep_experience": 1}, "data": {"settle_seconds": 0}}
    file = words_pipeline(tmp_path, **sections)
    assert [rlpipe("retrain", file, "--json").json["retrained"] for _ in range(2)] == [True, False]
    shutil.copytree(tmp_path / "model", tmp_path / "moved")
    assert rlpipe("pretrain", file, "--set=network.model=moved", "--json").json["reused"]
    write(tmp_path, *lines(), {"prompt": "red", "answer": "red"})
    assert rlpipe("retrain", file, "--json").json["ingest"]["transitions"] == 336 + 1 + 128
