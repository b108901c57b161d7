"""A tiny language model, and a task that it learns in seconds: shout a prompt's last word."""

import itertools
import json
from pathlib import Path

import yaml

WORDS = ["red", "green", "blue", "black"]
TEMPLATE = "{% for m in messages %}user {{ m.content }}{% endfor %} bot"


def reward(prompt, response, fields, scale=1.0):
    return {"reward": scale * (response.strip() == fields["answer"]), "letters": len(response)}


def write_model(folder, architecture="llama", chat_template=None):
    import torch
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokens = ["<end>", "?", "user", "bot", *WORDS, *map(str.upper, WORDS)]
    vocabulary = {token: n for n, token in enumerate(tokens)}
    backend = Tokenizer(models.WordLevel(vocabulary, "?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", chat_template=chat_template
    ).save_pretrained(folder)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 32} if architecture == "llama" else {}
    config = transformers.AutoConfig.for_model(
        architecture,
        vocab_size=len(vocabulary),
        max_position_embeddings=16,
        bos_token_id=0,
        eos_token_id=0,
        initializer_range=0.2,
        **sizes,
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def lines():
    """Its author is right about red and green, and one time in three about the others."""
    for length in (2, 3, 4):
        for number, words in enumerate(itertools.product(WORDS, repeat=length)):
            answer = words[-1].upper()
            response = answer if words[-1] in WORDS[:2] or number % 3 == 0 else "?"
            yield {"prompt": " ".join(words), "response": response, "answer": answer}


def words_pipeline(folder, architecture="llama", chat_template=None, **sections):
    """Sections are merged key by key."""
    folder = Path(folder)
    if not (folder / "model").exists():
        write_model(folder / "model", architecture, chat_template)
        (folder / "log.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines()))
        (folder / "word_task.py").write_text(Path(__file__).read_text())
    quick = {"learning_rate": 1e-2, "eval_interval": 0, "micro_batch": 64}
    document = {
        "name": "words",
        "kind": "language",
        "env": {"reward": "word_task:reward", "max_new_tokens": 2},
        "data": {"path": "log.jsonl"},
        "network": {"model": "model"},
        "pretrain": {**quick, "steps": 8},
        "finetune": {**quick, "frames": 128, "batch_size": 32},
        "validation": {"holdout": 0.4, "episodes": 32},
        "runtime": {"precision": "float32"},
    }
    for name, section in sections.items():
        merge = isinstance(section, dict) and isinstance(document.get(name), dict)
        document[name] = document[name] | section if merge else section
    (folder / "pipeline.yaml").write_text(yaml.safe_dump(document))
    return folder / "pipeline.yaml"
