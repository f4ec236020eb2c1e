"""Text files are Unicode unless their encoding is named."""

import gzip
import os
from pathlib import Path

import pytest

from prmflow.core.errors import InputError
from prmflow.data.records import open_text
from prmflow.data.sources import read_file

TABLE = "question,answer\ncafé ∫ 小明 🍎,1\n"


@pytest.fixture
def read(tmp_path):
    def read(content, encoding=None):
        (tmp_path / "a.csv").write_bytes(content)
        with open_text(tmp_path / "a.csv", encoding) as file:
            return file.read()

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_unicode_gives_the_same_text(read, encoding):
    content = TABLE.replace("\n", "\r\n").encode(encoding)
    assert read(content) == read(gzip.compress(content)) == TABLE


@pytest.mark.parametrize(("question", "encoding"), [("café", "cp1252"), ("Πόσα μήλα;", "cp1253"), ("求和", "gbk")])
def test_a_code_page_is_refused_until_it_is_named(read, question, encoding):
    table = f"question,answer\n{question},1\n"
    with pytest.raises(InputError, match=r"a\.csv.*prepare\.encoding"):
        read(table.encode(encoding))
    assert read(table.encode(encoding), encoding) == table


@pytest.mark.parametrize("content", [TABLE.encode() + b"th\xe9,2\n", TABLE.encode("utf-16")[:-1]])
def test_damaged_unicode_is_refused(read, content):
    with pytest.raises(InputError, match=r"prepare\.encoding"):
        read(content)


def test_a_gzipped_pipe_is_read():
    reading, writing = os.pipe()
    os.write(writing, gzip.compress("question\ncafé\n".encode("utf-16")))
    os.close(writing)
    with os.fdopen(reading), open_text(Path(f"/dev/fd/{reading}"), None) as file:
        assert file.read() == "question\ncafé\n"


def test_a_table_that_unpacks_past_the_limit_is_refused(tmp_path):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"question,answer\n" + b"a,1\n" * 5_000_000))
    with pytest.raises(InputError, match=r"a\.csv\.gz .* 100 "):
        next(read_file(tmp_path / "a.csv.gz"))
