"""The redaction that all exports share."""

import json
import random
import subprocess
import sys

import pytest

import car_core as car
from car_core.trace import make_assistant_message
from car_core.trace.redaction import Redactor, redact_traces

PASSWORD, KEY = "Qv83mZp1xLw7", "9fK2xQ7mZp4Lw8Rt1Vb6Nc3Hd5Js0YaE"
PASSWORD_FORMS = [
    "DB_PASS={}",
    "export PGPASSWORD='{}'",
    '{{"user": "bob", "pass": "{}"}}',
    "redis://:{}@cache:6379/0",
    "postgres://app:P@{}@db/prod",
    "mongodb://app:ab/{}@db/prod",
    "app:{}@tcp(db:3306)/prod",
    "sqlplus scott/{}@orcl",
    "db:5432:prod:app:{}",
    "curl -s \\\n  --user 'admin:{}' https://example.com",
    "mysqldump -u root -p{} prod",
    "sshpass -p '{}' ssh host",
    "docker login -u bob -p {}",
    "redis-cli -h cache -a {}",
    "machine example.com login bob password {}",
    "CREATE USER bob IDENTIFIED BY '{}';",
    "ALTER ROLE bob WITH PASSWORD '{}';",
    "- name: DB_PASSWORD\n  value: {}\n",
    '[{{"name": "DB_PASSWORD", "value": "{}"}}]',
    'log: {{\\"name\\":\\"DB_PASSWORD\\",\\"value\\":\\"{}\\"',
    '<add key="Password" value="{}"/>',
    "<db:password><![CDATA[{}]]></db:password>",
    "password: |\n  {}\n",
    'password: str = "{}"',
    'os.environ["DB_PASSWORD"] = "{}"',
    "define('DB_PASSWORD', '{}');",
    'user.setPassword("{}")',
    'requests.get(url, auth=("bob", "{}"))',
    "**Password:** `{}`",
    "| password | {} |",
    "Pwd={{{}}};",
    "DB_PASSWORD=a;b,c<{}\n",
    "echo 'root:{}' | chpasswd",
    "echo {} | docker login --password-stdin",
    "smbclient //host/share -U bob%{}",
    "htpasswd -cb users bob {}",
    "My password for the account is {}.",
    '"password":\n  "{}"',
    "<key>Password</key><string>{}</string>",
    "password%3D{}%26",
    "Cookie: theme=dark; id={}",
]
KEY_FORMS = [
    "AZURE_OPENAI_KEY={}",
    "APP_KEY=base64:{}",
    "https://example.com/f?sv=2022&sig={}%3D",
    "https://example.com/maps?key={}&q=1",
    "https://{}@example.com/repo.git",
    '{{"auths": {{"registry": {{"auth": "{}"}}}}}}',
    "aws configure set aws_secret_access_key {}",
    "client-key-data: {}",
    '[["X-Api-Key", "{}"]]',
    "https://hooks.slack.com/services/T01/B02/{}",
    "cut off: line\\nghp_{}",
    "gldt-{}",
    "Authorization: SSWS {}",
    'Authorization: Digest username="a", response="{}"',
    'API_KEYS=["{}"]',
    "https://example.com/api?code={}&state=1",
    "123456789:{}abc",
]
ORDINARY_TEXTS = [
    "Reset your password before Friday. The tests pass: 12 of 12.",
    '{"key": "shipping_address_2", "pass": true, "prompt_tokens": 412}',
    "sorted(rows, key=operator.itemgetter(1))",
    "idempotency_key=7c9e6679-7425-40de-944b-e07fc1f90ae7",
    "commit 3f9a1c77be204d5f8a6b0c1d2e3f4a5b6c7d8e9f",
    "http://localhost:8080/@scope/package, react@18.2.0, logo@2x.png, git@example.com:a/b",
    "order 4111111111111112 at 1736340625123, ratio 0.4111111111111111",
    "mkdir -p build && mysql -u root -p prod",
]


def redact(value):
    return Redactor(value).redact(value)


@pytest.mark.parametrize(
    ("form", "secret"),
    [*((form, PASSWORD) for form in PASSWORD_FORMS), *((form, KEY) for form in KEY_FORMS)],
)
def test_credential_is_masked(form, secret):
    text = form.format(secret)
    assert secret[-8:] not in redact(text)
    assert secret[-8:] not in redact(json.dumps({"output": text}))


def test_collected_credential_forms_are_masked(shared):
    for case in json.loads((shared / "data" / "masking.json").read_bytes()):
        assert case["must_not_appear"] not in redact(case["text"]), case["form"]


@pytest.mark.parametrize("text", ORDINARY_TEXTS)
def test_ordinary_text_is_unchanged(text):
    assert redact(text) == text


def test_placeholders_are_consistent():
    texts = [
        "Jane.Roe@example.com paid with 4111 1111 1111 1111 for bob@example.com.",
        '{"to": "jane.roe@example.com", "number": 4111111111111111}',
        "From bob@example.com, card 3782-822463-10005, for Jane.Roe…",
    ]
    assert redact(texts) == [
        "email-1@redacted.invalid paid with [card-1] for email-2@redacted.invalid.",
        '{"to": "email-1@redacted.invalid", "number": "[card-1]"}',
        "From email-2@redacted.invalid, card [card-2], for email-1@redacted.invalid…",
    ]


def test_address_truncated_in_its_domain_is_masked():
    assert redact(["jane@exa…", "jane@example.com", "robert@exa…"]) == [
        "email-1@redacted.invalid…",
        "email-1@redacted.invalid",
        "[email]…",
    ]


def test_new_address_gets_an_unused_placeholder():
    assert redact(["bob@example.com", "email-1@redacted.invalid"]) == [
        "email-2@redacted.invalid",
        "email-1@redacted.invalid",
    ]


def test_redaction_is_idempotent():
    generator = random.Random(0)
    texts = [*(form.format(KEY) for form in KEY_FORMS), *ORDINARY_TEXTS, "bob@example.com"]
    for _ in range(50):
        redacted = redact(generator.sample(texts, 4))
        assert redact(redacted) == redacted


def test_schema_of_a_password_parameter_stays_valid():
    schema = {"properties": {"password": {"type": "string"}}, "required": ["password", "user"]}
    assert redact(schema) == schema


def test_subagent_keeps_its_parent():
    parent = car.Trace([make_assistant_message("Mail bob@example.com.")])
    child = car.Trace([make_assistant_message("Sent.")], parent=parent.id)
    redacted_parent, redacted_child = redact_traces([parent, child])
    assert redacted_child.parent == redacted_parent.id != parent.id


def test_loading_the_detectors_does_not_capture_warnings():
    program = (
        "import warnings; from car_core.trace.secrets import mask_text; "
        "mask_text('a' * 40); warnings.warn('visible')"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    assert b"visible" in result.stderr
