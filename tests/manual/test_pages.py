"""Every setting, command and link that the manual shows exists."""

import re
from itertools import pairwise

import pytest
import yaml
from support.manual import PAGES, ROOT, examples, tokens

from rlpipe.cli.app import build_app
from rlpipe.config.data import DataSettings
from rlpipe.config.load import load_pipeline

REST_OF_THE_FILE = {"name": "example", "env": "Pendulum-v1", "data": {"path": "log.csv"}}
SETTINGS = [each for each in examples(language="yaml") if not each.text.startswith("# prefect")]


def load(folder, shown, overrides=()):
    if shown and shown.keys() <= DataSettings.model_fields.keys():
        shown = {"data": shown}
    document = REST_OF_THE_FILE | shown
    document["data"] = REST_OF_THE_FILE["data"] | document["data"]
    if "simulator" in shown and "env" not in shown:
        del document["env"]
    (folder / "pipeline.yaml").write_text(yaml.safe_dump(document))
    return load_pipeline(folder / "pipeline.yaml", overrides)


@pytest.mark.parametrize("example", SETTINGS, ids=str)
def test_its_settings_are_accepted(tmp_path, example):
    for module in examples(example.page, language="python"):
        if module.file:
            module.save(tmp_path)
    shown = yaml.safe_load(example.text) or {}
    assert load(tmp_path, shown).name == shown.get("name", "example")


@pytest.mark.parametrize("example", examples(language="sh"), ids=str)
def test_its_commands_exist(tmp_path, example):
    for program, *words in example.commands:
        if program.endswith("rlpipe"):
            build_app().parse_args(words, exit_on_error=False, print_error=False)
            overrides = [value for option, value in pairwise(words) if option == "--set"]
            load(tmp_path, {}, overrides)
        elif program == "make":
            assert re.search(rf"^{words[0]}:", (ROOT / "Makefile").read_text(), re.MULTILINE)
        for word in words:
            if word.startswith(("benchmarks/", "datasets/", "scripts/")):
                assert (ROOT / word).exists()


def anchors(page):
    parsed = tokens(page)
    titles = [title.content for token, title in pairwise(parsed) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    inline = [child for token in tokens(page) for child in token.children or ()]
    targets = [each.attrs.get("href") or each.attrs.get("src") for each in inline]
    return [target.partition("#")[::2] for target in targets if target and "://" not in target]


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_its_links_lead_somewhere(page):
    def leads_somewhere(file, anchor):
        target = (ROOT / page).parent / file if file else ROOT / page
        return target.exists() and (not anchor or anchor in anchors(target))

    assert ["#".join(link) for link in links(page) if not leads_somewhere(*link)] == []


def test_the_contents_list_every_page():
    listed = {f"docs/{file}" for file, _ in links("docs/README.md")}
    assert set(PAGES) - listed == {"README.md", "docs/README.md"}
