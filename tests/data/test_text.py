"""Short files are where a detector of encodings goes wrong."""

import gzip
import os
from pathlib import Path

import pytest

from prmflow.config.preparation import Prepare
from prmflow.core.errors import InputError
from prmflow.data import text
from prmflow.data.collection import collect
from prmflow.domains.math.domain import MathDomain

TABLE = "question,answer\ncafé,1\n"
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
WESTERN = ["q", "5 €", "½?", "café", "Wie groß, in m²?", "BMI?\n\x1a", "é\n\x1a"]
OTHER = ["Solve \N{MINUS SIGN}6x = \N{MINUS SIGN}36.", "∫₀¹ x² dx ≤ √2?", "小明有几个苹果?", "🍎+🍎"]


@pytest.fixture
def read(tmp_path):
    def read(content, encoding=None):
        (tmp_path / "a.csv").write_bytes(content)
        with text.open_text(tmp_path / "a.csv", encoding) as file:
            return file.read()

    return read


@pytest.mark.parametrize("question", WESTERN + OTHER)
def test_each_detected_encoding_gives_the_same_text(read, question):
    table = f"question,answer\n{question},1\n"
    for encoding in [*UNICODE, "cp1252"] if question in WESTERN else UNICODE:
        content = table.replace("\n", "\r\n").encode(encoding)
        assert read(content) == read(gzip.compress(content)) == table, encoding


@pytest.mark.parametrize("start", ["plain text, ", "text from joined DOS files, " * 9 + "\x1a"])
def test_a_file_whose_sample_is_ascii_is_read_as_utf8(read, monkeypatch, start):
    monkeypatch.setattr(text, "SAMPLE_BYTES", 1000)
    assert read((start * 100 + "café").encode()).endswith("café")


@pytest.mark.parametrize(("question", "encoding"), [("Πόσα μήλα;", "cp1253"), ("求和", "gbk")])
def test_another_code_page_is_refused_until_it_is_named(read, question, encoding):
    table = f"question,answer\n{question},1\n"
    with pytest.raises(InputError, match=r"line 2: .*prepare\.encoding"):
        read(table.encode(encoding))
    assert read(table.encode(encoding), encoding) == table


@pytest.mark.parametrize(
    "content",
    [
        TABLE.encode() + b"th\xe9,2\n",
        b"\xef\xbb\xbfquestion,answer\nth\xe9,2\n",
        TABLE.encode("utf-16")[:-1],
    ],
)
def test_damaged_unicode_is_not_read_as_windows_1252(read, content):
    with pytest.raises(InputError, match=r"prepare\.encoding"):
        read(content)


@pytest.mark.parametrize("content", [TABLE.encode("utf-16") + b"\x00\xdc,\x00", TABLE.encode("utf-32")[:-2]])
def test_a_damaged_file_that_passes_for_another_utf_gives_no_problems(tmp_path, content):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(InputError, match=r"a\.csv"):
        collect(Prepare(data=str(tmp_path / "a.csv")), MathDomain())


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
def test_a_file_with_no_byte_order_mark_and_little_ascii_is_read(read, encoding):
    table = "q,a\n" + "小明有几个苹果" * 200 + ",1\n"
    assert read(table.encode(encoding)) == table


def test_a_byte_order_mark_is_dropped_where_utf8_is_named(read):
    assert read("café".encode("utf-8-sig"), "UTF8") == "café"


def test_a_gzipped_pipe_is_read():
    reading, writing = os.pipe()
    os.write(writing, gzip.compress("question\ncafé\n".encode("utf-16")))
    os.close(writing)
    with os.fdopen(reading), text.open_text(Path(f"/dev/fd/{reading}"), None) as file:
        assert file.read() == "question\ncafé\n"
