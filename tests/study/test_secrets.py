"""What provenance masks, in the environment and in a script."""

import pytest

from gpuhooks.study.provenance.secrets import Secrets


@pytest.mark.parametrize(
    ("name", "value", "saved"),
    [
        *((name, "x", "***") for name in ("WANDB_API_KEY", "PGPASSWORD", "MYSQL_PWD", "SLURM_JWT")),
        ("https_proxy", "http://me:p@ss@localhost:1/", "http://***@localhost:1/"),
        (
            "ARGS",
            "--api-key abc --size 3 --password='a b'",
            "--api-key *** --size 3 --password=***",
        ),
        ("JSON", '{"secret": "abc", "n": 1}', '{"secret": ***, "n": 1}'),
        ("SLURM_EXPORT_ENV", "ALL,MY_TOKEN=abc,N=2", "ALL,MY_TOKEN=***,N=2"),
        ("HEADER", "Authorization: Bearer abc", "Authorization: ***"),
        ("X", "hf_" + "a" * 30, "***"),
        ("X", "TOKEN=$(cat file)", None),
        ("NUM_KEY_VALUE_HEADS", "8", None),
        ("MAX_TOKENS", "4096", None),
        ("PAD_TOKEN", "<pad>", None),
        ("VAULT_TOKEN_ID", "0123456789abcdef", "***"),
        ("SECRET_TOKEN_ID", "1234", "***"),
        ("API_KEY", "1234", "***"),
        ("PWD", "/home/me", None),
        ("TOKENIZERS_PARALLELISM", "false", None),
        ("LD_LIBRARY_PATH", "/opt/keyutils/lib:/usr/lib", None),
    ],
)
def test_masking(name, value, saved):
    assert Secrets({name: value}).environment() == {name: saved or value}


@pytest.mark.parametrize(
    ("line", "saved"),
    [
        ("wandb login --relogin 0123abcd", "wandb login --relogin ***"),
        ("setenv API_TOKEN abc", "setenv API_TOKEN ***"),
        ("curl -s -u me:abc localhost", "curl -s -u *** localhost"),
        ("sshpass -p abc ssh -p 22 n1", "sshpass -p *** ssh -p 22 n1"),
        ("mysql -u me -pabc db", "mysql -u me -p*** db"),
        ("docker login -u me -p abc", "docker login -u me -p ***"),
        ('curl -H "Authorization: token abc" x', 'curl -H "Authorization: ***" x'),
        ("API_KEY=abc,def; ls", "API_KEY=***; ls"),
        ('PASSWORD=ab"cd ef" app', "PASSWORD=*** app"),
        ('PASSWORD="a\\"bc" app', "PASSWORD=*** app"),
        ("PASSWORD=$'abc' app", "PASSWORD=*** app"),
        ("PASSWORD=${P:-abc} app", "PASSWORD=*** app"),
        ('PASSWORD="${P:-abc}" app', "PASSWORD=*** app"),
        ("app -password abc -n 2", "app -password *** -n 2"),
        ("DB=postgres://me:a/bc@localhost/db", "DB=postgres://***@localhost/db"),
        ("U=https://hooks.slack.com/services/T0/B0/abc", "U=https://hooks.slack.com/***"),
        (
            "app --pad_token_id=0 --eos-token-id -1 --num_key_value_heads 8 --token 12",
            "app --pad_token_id=0 --eos-token-id -1 --num_key_value_heads 8 --token ***",
        ),
        ("""app --config '{"bos_token_id": 1, "key_dim": 64}'""", None),
        ("app --max-tokens 512 num_tokens=5", None),
        ('wandb login "$KEY"; PASSWORD=${P} mysql -p db', None),
        ("curl localhost; python -u app.py; srun -p gpu app", None),
    ],
)
def test_secrets_in_a_script(line, saved):
    assert Secrets({}).mask(line) == (saved or line)
