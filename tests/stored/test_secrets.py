"""What counts as a credential, and what is an ordinary keyword."""

import json

import pytest

from rightnet.stored.secrets import without_echoes, without_secrets

NAMES = "api_key apiKey APIKEY X-Api-Key token hf_token accessToken password db_pass PWD client_secret Authorization"


@pytest.mark.parametrize("name", [*NAMES.split(), "aws_secret_access_key", "license_key", "password2", "auth"])
def test_a_credential_is_known_by_its_name_at_any_depth(name):
    args = {"seed": 1, "env_kwargs": json.dumps({"size": 3, "servers": [{name: "hunter2", "port": 80}]})}
    hidden = {"size": 3, "servers": [{name: "<hidden>", "port": 80}]}
    assert without_secrets(args) == {"seed": 1, "env_kwargs": json.dumps(hidden)}


@pytest.mark.parametrize(
    "form",
    [
        "postgresql://ann:{}@db.example:5432/sim",
        "redis://:{}@db.example",
        "https://{}@git.example/sim.git",
        "https://sim.example/v1?level=2&api_key={}&size=3",
        "https://sim.example/v1?token={}",
        "Server=db;Uid=ann;Pwd={};Database=sim",
        "host=db password={} dbname=sim",
        "ann:{}@tcp(db:3306)/sim",
        "Bearer {}",
        "simulator --auth-token={} --fast",
    ],
)
def test_only_the_credential_in_a_text_is_hidden(form):
    assert without_secrets({"where": form.format("hunter2hunter2")}) == {"where": form.format("<hidden>")}
    assert without_secrets(form.format("<hidden>")) == form.format("<hidden>")


def test_odd_credentials():
    given = {"url": "amqp://ann:p@s/s@mq/a", "password": 1234, "argv": ["--token", "abc", "--size", "3"]}
    given |= {"key": "0123456789abcdef0123", "model": "sk-" + "a1" * 12, "auth": ["ann", "abc"]}
    hidden = {"url": "amqp://ann:<hidden>@mq/a", "argv": ["--token", "<hidden>", "--size", "3"]}
    assert without_secrets(given) == dict.fromkeys(given, "<hidden>") | hidden


def test_ordinary_keywords_stay_to_the_letter():
    kwargs = {"max_tokens": 8, "token": 3, "tokenizer": "gpt2", "eos_token": "</s>", "key": "red", "obs_key": "pixels"}
    kwargs |= {"secret_length": 4, "secret": [1, 2], "use_auth": True, "api_key": None, "compass": "on", "n_pass": 2}
    kwargs |= {"url": "http://sim.example:80/a@b?level=2", "author": "ann@example.org", "tokens": ["x", "o"]}
    text = json.dumps(kwargs | {"noise": float("nan")}, indent=3)
    assert without_secrets({"env_kwargs": text, "sizes": (1, 3)}) == {"env_kwargs": text, "sizes": (1, 3)}


def test_an_error_that_quotes_a_credential():
    args = {"env_kwargs": json.dumps({"login": {"token": "hunter2"}, "db": "mysql://ann:swordfish@db", "size": "huge"})}
    assert without_echoes("hunter2 and swordfish refused: huge", args) == "<hidden> and <hidden> refused: huge"
