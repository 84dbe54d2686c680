"""Secrets in command lines and in the titles of cells."""

import pytest

from jupyter_gpumem.machine.secrets import masked_command, masked_line


@pytest.mark.parametrize(
    "line",
    [
        "serve --token SECRET --port 80",
        "serve --IdentityProvider.token=SECRET --port 80",
        "env HF_TOKEN=SECRET run --port 80",
        "get https://me:SECRET@example.org/x --port 80",
        "get https://example.org/?a=1&access_token=SECRET --port 80",
        "login hf_SECRETSECRET --port 80",
        'run {"password":"SECRET"} --port 80',
    ],
)
def test_tokens_are_masked(line):
    shown = masked_command(line.split())
    assert "SECRET" not in shown and "***" in shown and shown.endswith("--port 80")


def test_ordinary_arguments_are_not():
    line = "python train.py --tokenizer gpt2 --keyframes=3"
    assert masked_command(line.split()) == line


@pytest.mark.parametrize(
    "line",
    [
        "API_KEY = 'SECRET'",
        "password = 'two SECRET words'",
        'os.environ["HF_TOKEN"] = "SECRET"',
        'os.environ.setdefault("WANDB_API_KEY", "SECRET")',
        'token: str | None = r"SECRET"',
        'api_key = """SECRET"""',
        'headers = {"auth": "Bearer SECRET"}',
        "wandb.login(key='SECRET')",
        "login('hf_SECRETSECRET')",
        'headers = {"Authorization": "Basic SECRET"}',
        'os.environ["DB_PASS"] = "SECRET"',
        'get(url, auth=("bob", "SECRET"))',
        "!curl -u bob:SECRET -H 'X: Bearer SECRET'",
        "%env HF_TOKEN SECRET",
        "%env HF_TOKEN=SECRET",
        "!hf auth login --token SECRET",
        "db = connect('postgres://me:SECRET@localhost/x')",
    ],
)
def test_secrets_in_code_are_masked(line):
    assert "SECRET" not in masked_line(line) and "***" in masked_line(line)


@pytest.mark.parametrize("line", ["tokenizer = load('gpt2')", "for key in keys_of(model): pass"])
def test_ordinary_code_is_not(line):
    assert masked_line(line) == line
