"""The reward of datasets/language.yaml. `python datasets/largest.py` writes its log.

The log comes from a lazy rule, which mostly names the first digit and else guesses.
"""

import json
import random
from pathlib import Path
from typing import Any

LINES = 3_000


def reward(prompt: str, response: str, fields: dict[str, Any]) -> float:
    return float(response.strip() == fields["answer"])


def main() -> None:
    draw = random.Random(0)
    with Path(__file__).with_name("language.jsonl").open("w") as file:
        for _ in range(LINES):
            digits = draw.sample("0123456789", 4)
            prompt, fields = f"Largest of {' '.join(digits)}:", {"answer": max(digits)}
            response = f" {digits[0] if draw.random() < 0.8 else draw.choice(digits)}"
            line = {"prompt": prompt, "response": response, **fields}
            print(json.dumps(line | {"reward": reward(prompt, response, fields)}), file=file)


if __name__ == "__main__":
    main()
