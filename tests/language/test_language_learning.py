import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support.cli import rlpipe as command
from support.training import stop_at
from support.words import TEMPLATE, lines, words_pipeline

import rlpipe
from rlpipe.config.load import load_pipeline
from rlpipe.errors import StoppedError
from rlpipe.language.corpus import Line, purpose_of
from rlpipe.language.grpo import advantages
from rlpipe.language.model import load_model
from rlpipe.language.sft import better_responses
from rlpipe.language.tokens import Texts, log_probs
from rlpipe.pipeline import run_of, train
from rlpipe.progress import silent
from rlpipe.stages.ingest import ingest

LORA = {"lora": {"rank": 4}}
PROMPTS, RESPONSES = [[4, 5, 6], [7], [5, 4], [6, 6, 6, 6]], [[6, 0], [7, 1, 0], [0], [4, 5]]


def test_each_stage_raises_the_held_out_reward_and_the_gate_compares(tmp_path):
    finetune = {"frames": 1280, "batch_size": 64, "eval_interval": 640}
    validation = {"info": {"letters": "last"}, "scenarios": {"half": {"kwargs": {"scale": 0.5}}}}
    file = words_pipeline(
        tmp_path, pretrain={"steps": 30, "keep": 1}, finetune=finetune, validation=validation
    )
    first = rlpipe.run(file, ["finetune=null"])
    assert first.ingest.mean_return == pytest.approx(2 / 3, abs=0.01)
    assert 0.3 < first.validate.scores["pretrained"].mean < 0.8

    second = rlpipe.run(file)
    scores = second.validate.scores
    assert second.pretrain.reused
    assert scores["finetuned"].mean > 0.9
    assert scores["champion"].mean == scores["pretrained"].mean
    assert second.validate.scenarios["half"]["finetuned"].mean == scores["finetuned"].mean / 2
    assert (second.promote.promoted, second.promote.version) == (True, 2)
    assert [step for step, _ in second.finetune.curve] == [0, 640, 1280]
    assert "GRPO" in Path(second.report).read_text()
    assert rlpipe.load_policy(second.promote.policy)(["red blue", "green black"]) == [
        "BLUE",
        "BLACK",
    ]

    drawn = (Path(second.finetune.path) / "frames/responses.jsonl").read_text().splitlines()
    assert len(drawn) == 1280
    assert {purpose_of(json.loads(line)["prompt"], 0.4) for line in drawn} == {None}
    assert not rlpipe.run(file, ["pretrain.steps=1", "finetune=null"]).promote.promoted


def test_a_held_out_prompt_never_reaches_pretraining(tmp_path):
    def weights(folder, spoil):
        file = words_pipeline(folder)
        rows = (
            line | {"response": "bot", "reward": 9} if spoil(line) else line for line in lines()
        )
        (folder / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return Path(command("pretrain", file, "--json").json["policy"]).read_bytes()

    clean = weights(tmp_path / "a", lambda line: False)
    assert weights(tmp_path / "b", lambda line: purpose_of(line["prompt"], 0.4)) == clean
    assert weights(tmp_path / "c", lambda line: True) != clean


@pytest.mark.parametrize(
    ("rewards", "keep", "kept"),
    [
        ([1, 2, 3, 4], 0.5, [3, 4]),
        ([0, 0, 0, 1], 0.5, [1]),
        ([0, 1, 1, 1], 0.25, [1, 1, 1]),
        ([2, 2], 0.5, [2, 2]),
        ([0, 1], 1, [0, 1]),
    ],
)
def test_the_better_responses(rewards, keep, kept):
    logged = [Line("a", {}), *(Line("a", {}, "b", reward) for reward in rewards)]
    assert [line.reward for line in better_responses(logged, keep)] == kept


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_the_supervised_loss_is_the_models_own_without_padding(tmp_path, architecture):
    loss = rlpipe.make_trainer(words_pipeline(tmp_path, architecture)).loss_module
    total = 0
    for prompt, response in zip(PROMPTS, RESPONSES, strict=True):
        ids, labels = torch.tensor([prompt + response]), [[-100] * len(prompt) + response]
        total += loss.model.network(ids, labels=torch.tensor(labels)).loss * len(response)
    given = loss(Texts.padded(loss.model, PROMPTS, RESPONSES), True)["loss_actor"]
    torch.testing.assert_close(given, total / 8)


@pytest.mark.parametrize("micro_batch", [1, 3, 4])
def test_grpos_gradient_follows_its_equations_however_it_is_accumulated(tmp_path, micro_batch):
    finetune = {"micro_batch": micro_batch, "kl": 0.3, "clip": 0.1, "temperature": 1.5}
    trainer = rlpipe.make_trainer(words_pipeline(tmp_path, finetune=finetune), "finetune")
    loss = trainer.loss_module
    texts = Texts.padded(loss.model, PROMPTS, RESPONSES)
    current = log_probs(loss.model.network, texts, 1.5)
    old, start = current.detach() + 0.3 * torch.randn(2, 4, 3, generator=torch.manual_seed(0))
    advantage = advantages(torch.tensor([1.0, 3.0, 5.0, 0.0]), 2)
    torch.testing.assert_close(advantage, torch.tensor([-1.0, 1, 1, -1]) / 2**0.5)

    ratio, q, gain = (current - old).exp(), (start - current).exp(), advantage[:, None]
    each = -torch.minimum(ratio * gain, ratio.clamp(0.9, 1.1) * gain) + 0.3 * (q - q.log() - 1)
    expected = torch.autograd.grad(each[texts.response_mask].mean(), list(loss.trained))
    texts = texts._replace(advantage=advantage, old_log_prob=old, reference_log_prob=start)
    trainer.optimization_stepper.gradients(texts, True)
    torch.testing.assert_close([weight.grad for weight in loss.trained], list(expected))


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_lora_is_merged_into_the_checkpoint_and_its_start_is_the_reference(tmp_path, architecture):
    file = words_pipeline(tmp_path, architecture, network=LORA)
    trainer = rlpipe.make_trainer(file, "finetune", ["finetune.temperature=3"])
    loss = trainer.loss_module
    texts = Texts.padded(loss.model, PROMPTS, RESPONSES)
    before = log_probs(loss.model.network, texts)
    trainer.train()
    trainer.save_policy(tmp_path / "policy.safetensors")
    after = log_probs(loss.model.network, texts)
    assert (after - before).abs().max() > 0.1
    merged = load_model(tmp_path / "policy.safetensors").network
    torch.testing.assert_close(log_probs(merged, texts), after, atol=1e-4, rtol=1e-4)
    with loss.at_start() as network:
        torch.testing.assert_close(log_probs(network, texts), before)
    assert all("lora" in name for name in loss.weights())


def trained(file, *overrides, progress=silent):
    """Both stages, without validation."""
    run = run_of(load_pipeline(file, overrides), progress)
    return train(run, ingest(run).artifact)


def test_mixed_precision_learns_the_same_and_keeps_float32_weights(tmp_path):
    file = words_pipeline(tmp_path, finetune={"frames": 32})
    full, mixed = (
        trained(file, f"runtime.precision={p}", f"store={p}") for p in ("float32", "bfloat16")
    )
    assert mixed.finetune.runtime["precision"] == "bfloat16"
    ours, theirs = (load_file(each.pretrain.policy)["lm_head.weight"] for each in (mixed, full))
    assert ours.dtype == torch.float32
    assert 0 < (ours - theirs).abs().mean() < 0.01


@pytest.mark.parametrize(("step", "network"), [(3, {}), (64, {}), (64, LORA)])
def test_a_stopped_run_resumes_to_the_same_files(tmp_path, step, network):
    finetune = {"epochs": 2, "eval_interval": 64, "temperature": 2}
    file = words_pipeline(tmp_path, network=network, finetune=finetune)
    whole = trained(file, "store=whole")
    with pytest.raises(StoppedError):
        trained(file, progress=stop_at(step))
    resumed = trained(file)
    assert (resumed.pretrain.resumed_from or resumed.finetune.resumed_from) == step
    assert resumed.finetune.updates == 8
    assert resumed.finetune.artifact.manifest.files == whole.finetune.artifact.manifest.files


def test_the_export_is_a_folder_that_transformers_loads(tmp_path):
    file = words_pipeline(tmp_path, "gpt2", TEMPLATE, network=LORA, pretrain={"steps": 30})
    policy = rlpipe.load_policy(rlpipe.run(file, ["finetune=null"]).promote.policy)
    out = command("export", file, "--out", tmp_path / "served", "--json").json["path"]
    model = transformers.AutoModelForCausalLM.from_pretrained(out)
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    prompts = [line["prompt"] for line in lines()][::30]
    answers = []
    for prompt in prompts:
        turn = [{"role": "user", "content": prompt}]
        given = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
        new = model.generate(**given)[0, given["input_ids"].shape[1] :]
        answers.append(tokenizer.decode(new, skip_special_tokens=True))
    assert answers == policy(prompts)
    assert len(set(answers)) > 2
    assert "exists already" in command("export", file, "--out", out).err
