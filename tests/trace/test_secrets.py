"""Tests of secret masking."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from car_core.trace.redaction import Redactor
from car_core.trace.secrets import MASK, is_secret_name, mask_text

KEY = "sk-" + "proj-a1B2c3D4e5F6g7H8i9J0"


@pytest.mark.parametrize(
    ("template", "secret"),
    [
        ("Use {} for the call.", KEY),
        ("id {} was rotated", "AKIA" + "ABCDEFGH12345678"),
        ("git push with {}", "ghp_" + "a" * 36),
        ("Authorization: Bearer {}\nAccept: */*", "abc123.def456"),
        ("Authorization: Basic {}", "dXNlcjpwYXNz"),
        ("send bearer {} along", "9f8e7d6c5b4a"),
        ("postgres://ana:{}@db.example/orders", "tr0ub4dor"),
        ("export DB_PASSWORD={} && run", "swordfish"),
        ("GET /orders?api_key={}&page=2", "plainword"),
        ('{{"user": "ana", "accessToken": "{}", "n": 1}}', "two words"),
        ('"{{\\"password\\": \\"{}\\"}}"', "swordfish"),
        ("{{'client_secret': '{}'}}", "swordfish"),
        ("My password is {}. Please log in.", "hunter2"),
        ("The API key: {}, keep it safe", "Zx81kQp0"),
        ("login --token {} --verbose", "swordfish"),
        ("user: ana\npassword: {}\nport: 5", "swordfish"),
        ("a\n{}\nb", "-----BEGIN RSA PRIVATE KEY-----\nMIIE+a/b\n-----END RSA PRIVATE KEY-----"),
    ],
)
def test_only_the_secret_is_masked(template, secret):
    masked = mask_text(template.format(secret))
    assert masked == template.format(MASK)
    assert mask_text(masked) == masked


@pytest.mark.parametrize(
    "text",
    [
        "The drug lost its marketing authorization in 2019.",
        "Prior authorization: denied by the insurer",
        "The password is incorrect. Reset your password now.",
        "The bearer instrument was a token gesture.",
        '{"prompt_tokens": 240, "max_tokens": 5, "token_count": 3, "password": null}',
        "The secretary: Ms. O'Neil2 runs the task-management-system-2024-edition",
        "The session cookie is httpOnly",
        "See https://example.org:8080/a@b",
    ],
)
def test_ordinary_text_is_unchanged(text):
    assert mask_text(text) == text


def test_a_value_keeps_its_shape():
    value = {"X-Api-Key": "abc", "log": [f"key {KEY}", 3], "credentials": {"pin": 1234, "ok": True}}
    assert Redactor().redact(value) == {
        "X-Api-Key": MASK,
        "log": [f"key {MASK}", 3],
        "credentials": {"pin": MASK, "ok": True},
    }
    assert not any(map(is_secret_name, ["prompt_tokens", "tokenizer", "keyword", "author"]))


@given(st.text(), st.text())
def test_a_key_is_masked_in_any_surroundings(before, after):
    text = f"{before} {KEY} {after}"
    assert KEY not in mask_text(text)
    assert KEY not in json.dumps(Redactor().redact({text: [text]}))
