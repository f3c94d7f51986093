"""The bytes of a user's file become the same text, whether it is read whole or as a stream."""

import codecs
import io

import pytest

from gpuhooks.system.decoding import as_text, decode

TEXT = "Durée (µs)\n1\n"


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (TEXT.encode(), TEXT),
        (TEXT.encode("utf-8-sig"), TEXT),
        (codecs.BOM_UTF16_LE + TEXT.encode("utf-16-le"), TEXT),
        (codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"), TEXT),
        (TEXT.encode("cp1252"), "Dur\ufffde (\ufffds)\n1\n"),
        (b"\0\0\0\0" + TEXT.encode(), "\0\0\0\0" + TEXT),
        (b"", ""),
    ],
    ids=["utf-8", "excel", "powershell", "big-endian", "cp1252", "after a crash", "empty"],
)
def test_only_a_byte_order_mark_says_that_a_file_is_not_utf8(data, text):
    assert decode(data) == text
    assert as_text(io.BufferedReader(io.BytesIO(data))).read() == text


def test_bytes_that_are_not_text_can_be_kept():
    data = b"File=/dev/caf\xe9"
    assert decode(data, "surrogateescape").encode(errors="surrogateescape") == data
