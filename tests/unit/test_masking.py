"""Secrets in command lines."""

import pytest

from jupyter_gpumem.system.processes import masked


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
    shown = masked(line.split())
    assert "SECRET" not in shown and "***" in shown and shown.endswith("--port 80")


def test_ordinary_arguments_are_not():
    line = "python train.py --tokenizer gpt2 --keyframes=3"
    assert masked(line.split()) == line
