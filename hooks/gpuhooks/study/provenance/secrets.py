"""Masks secrets, by the names of variables and by the look of values. It errs towards masking."""

from __future__ import annotations

import re
from collections.abc import Mapping

MASK = "***"
_LEAST_CHARS = 8  # a shorter secret would also be found where it is not one
_NAME = re.compile(
    r"secret|passw|passphrase|passcode|credential|cookie|webhook|private|connection_?string"
    r"|(token|key|pass|auth|authorization|jwt|creds?|bearer)s?(?![a-z])"
    r"|[_-](pwd|pw|pat|dsn|sas|sig|signature)(?![a-z])",
    re.IGNORECASE,
)
# In a model's settings a token is a piece of text, and a key is the partner of a query.
_OF_A_MODEL = re.compile(
    r"key[_-]?value[_-]?(heads?|dim|groups?|size)|tokens?[_-]?(ids?|len(gth)?|count|budget|limit)$"
    r"|tokens?[_-]per[_-]|(?<![a-z])(pad|[be]os|unk|cls|sep|mask)[_-]?token$|tokens$"
    r"|key[_-]?(dim|size|len(gth)?|channels)$",
    re.IGNORECASE,
)
_OF_NO_SECRET = re.compile(r"""(["']?)(-?[0-9]{1,7}|<[\w|/]{1,20}>|\[[A-Z]{3,4}\])\1""")
_ASSIGNMENT = re.compile(r"""(?<![\w.-])([\w.-]+)(["']?[ \t]*[=:][ \t]*|[ \t]+)""")
_COUNT = re.compile(r"(?i:tokens)[ \t=:]+[0-9]{1,7}(?![^\s,;&])")  # as in --max-tokens 512
_REFERENCE = re.compile(r""""?\$(?:\w+|\{\w+\}|\()""")  # to where the secret is kept
_QUOTED = r"""(?:"(?:\\.|[^"\\\n])*"|\$?'[^'\n]*')"""
# A shell's word. A comma ends it only before a space, or another name and its value.
_VALUE = re.compile(
    rf"""(?:(?i:bearer|basic|token) )?(?:{_QUOTED}|\\.|[^\s,;&"'])"""
    rf"""(?:(?!["'][\s,;]){_QUOTED}|\\.|[^\s,;&"']|,(?![\s"']|[\w.-]+[=:]))*"""
)
# Commands that take a secret with no telling name before it.
_WORDS = r"(?:[ \t]+[^\s;&|]+){0,20}?[ \t]+"
_ARGUMENT = re.compile(
    r"(\b(?:wandb[ \t]+login(?:[ \t]+--[\w-]+)*[ \t]+(?!-)"
    rf"|(?:sshpass|(?:docker|podman|registry|remote) login){_WORDS}-p[ \t]*"
    rf"|(?:mysql|mariadb)\w{{0,9}}{_WORDS}-p"
    rf"|curl{_WORDS}(?:-u[ \t]*|--user[ \t]+)))"
    rf"""(?!"?\$)(?:{_QUOTED}|[^\s;&|]+)"""
)
_LOOKS = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----[\s\S]*?(?:-----END [A-Z ]*-----|\Z)"
    r"|(?<=://)[^/\s]+(?=@)"  # a URL's user and password
    r"|(?<=://)[\w.-]+:(?![0-9]+/)[^\s@]+(?=@)"  # the same, with a slash in the password
    r"|(?<=hooks\.slack\.com/)[\w/-]+|(?<=/webhooks/)[\w/-]+"
    r"|(?<=Bearer )[\w.~+/=-]{8,}"
    r"|\b(?:gh[pousr]_|github_pat_|glpat-|hf_|sk-|xox[a-z]-|pypi-|nvapi-|AIza)[\w-]{16,}"
    r"|\b(?:AKIA|ASIA)[A-Z0-9]{16}\b"
    r"|(?<![\w-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*"
)


def _is_secret(name: str, value: str) -> bool:
    """A model's setting is kept only with a value such as 8 or <pad>: an id can be secret."""
    return bool(_NAME.search(_OF_A_MODEL.sub("", name) if _OF_NO_SECRET.fullmatch(value) else name))


class Secrets:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        known = {value for name, value in environment.items() if _is_secret(name, value)}
        self._known = sorted((v for v in known if len(v) >= _LEAST_CHARS), key=len, reverse=True)

    def environment(self) -> dict[str, str]:
        return {
            name: MASK if value and _is_secret(name, value) else self.mask(value)
            for name, value in sorted(self._environment.items())
        }

    def mask(self, text: str) -> str:
        for secret in self._known:
            text = text.replace(secret, MASK)
        text = _ARGUMENT.sub(rf"\1{MASK}", _LOOKS.sub(MASK, text))
        pieces, done = [], 0
        for match in _ASSIGNMENT.finditer(text):
            name, sign = match.groups()
            by_csh = text.endswith(("setenv ", "setenv\t"), 0, match.start())
            assigns = sign.strip() or name.startswith("-") or by_csh
            if match.start() < done or not assigns or not _NAME.search(name):
                continue
            harmless = _REFERENCE.match(text, match.end()) or _COUNT.match(text, match.end(1) - 6)
            value = None if harmless else _VALUE.match(text, match.end())
            if value and _is_secret(name, value[0].rstrip("})")):
                pieces += [text[done : match.end()], MASK]
                done = value.end()
        return "".join(pieces) + text[done:]
