import json
import math
from typing import Any

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlpipe.store.documents import DamagedError, Document, NewerFormatError, decode, encode
from rlpipe.store.secrets import redact


class Note(Document):
    format: int = 2
    value: Any = None


# Drawing from all of Unicode takes seconds to set up.
texts = st.text(st.sampled_from('a "\\\n\0\x7fé\u2028\uffff🙂'))
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | texts,
    lambda inner: st.lists(inner) | st.dictionaries(texts, inner),
    max_leaves=8,
)


@given(json_values)
def test_any_value_comes_back(value):
    assert decode(Note, encode(Note(value=value)), "note").value == value


def test_nan_comes_back():
    assert math.isnan(decode(Note, encode(Note(value=[math.nan])), "note").value[0])


def test_no_cut_and_no_flipped_bit_gives_another_value():
    note = Note(value={"mean": -153.25, "name": "é"})
    content = encode(note)
    variants = [content[:end] for end in range(len(content))] + [
        content[:at] + bytes([content[at] ^ 1 << bit]) + content[at + 1 :]
        for at in range(len(content))
        for bit in range(8)
    ]
    accepted, messages = [], []
    for variant in variants:
        try:
            accepted.append(decode(Note, variant, "note.json"))
        except (DamagedError, NewerFormatError) as error:
            messages.append(str(error))
    assert all(read == note for read in accepted)
    assert all(message.startswith("note.json") for message in messages)


def test_an_older_format_is_read_and_a_newer_one_is_refused_by_name():
    assert decode(Note, encode(Note(format=1)), "note.json").format == 1
    with pytest.raises(NewerFormatError, match=r"note\.json has format 3.*Upgrade"):
        decode(Note, json.dumps({"format": 3, "unheard": "of"}).encode(), "note.json")


@pytest.mark.parametrize(
    ("given_value", "shown"),
    [
        ("s3://AKIA:se/cr+et@bucket/runs", "s3://***@bucket/runs"),
        ("see https://token@host/a and more", "see https://***@host/a and more"),
        ("ftp://me:p@ss@host/a", "ftp://***@host/a"),
        ("https://host/log.csv?X-Amz-Signature=abc&b=1", "https://host/log.csv?***"),
        (
            {"kwargs": {"db_password": "x", "api-key": "y"}},
            {"kwargs": {"db_password": "***", "api-key": "***"}},
        ),
        (["the key hunter2hunter2 is wrong"], ["the key *** is wrong"]),
    ],
)
def test_credentials_are_hidden(given_value, shown, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2hunter2")
    assert redact(given_value) == shown


@pytest.mark.parametrize(
    "value",
    [
        "s3://bucket/day-?.csv",
        "http://host:80/a@b.csv",
        "logs/a@b.csv",
        {"end_token": 2, "key": "a"},
    ],
)
def test_what_is_no_credential_stays(value):
    assert redact(value) == value
