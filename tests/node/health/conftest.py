import functools

import pytest

from support.ward import Ward


@pytest.fixture
def ward_of(tmp_path, monkeypatch, capsys):
    return functools.partial(Ward, tmp_path, monkeypatch, capsys)


@pytest.fixture
def ward(ward_of):
    """Two H100s, which have been seen healthy."""
    ward = ward_of()
    assert ward.found() == {}
    return ward
