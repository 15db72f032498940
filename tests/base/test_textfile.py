"""Bytes become the text that was saved, or a clear error."""

import codecs
import gzip
from pathlib import Path

import pytest

from trunkline.base.errors import InputError
from trunkline.base.textfile import open_text, read_text
from trunkline.importing.logs.damage import log_text

TEXT = "run,loss\ngröße “1” €,3.5\n"
UNICODE = {
    "utf-8": TEXT.encode(),
    "utf-8 with a mark": TEXT.encode("utf-8-sig"),
    "utf-16-le": codecs.BOM_UTF16_LE + TEXT.encode("utf-16-le"),
    "utf-16-be": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    "windows line ends": TEXT.replace("\n", "\r\n").encode(),
    "old mac line ends": TEXT.replace("\n", "\r").encode(),
}


def saved(content, name="file.csv"):
    Path(name).write_bytes(content)
    return Path(name)


def streamed(path):
    with open_text(path) as file:
        return file.read()


@pytest.mark.parametrize("read", [read_text, log_text, streamed])
@pytest.mark.parametrize("form", UNICODE)
def test_unicode_reads_as_it_was_saved(form, read):
    assert read(saved(UNICODE[form])) == TEXT
    assert read(saved(gzip.compress(UNICODE[form]), "file.csv.gz")) == TEXT


@pytest.mark.parametrize("read", [read_text, log_text])
def test_windows_1252_is_found_however_late_it_shows(read):
    text = "a,1\n" * 100_000 + TEXT
    assert read(saved(text.encode("cp1252"))) == text


@pytest.mark.parametrize("content", [TEXT.encode("cp1252"), b"\x05\0\xe9\x01" * 100])
def test_a_corpus_is_never_guessed_at(content):
    with pytest.raises(UnicodeError):
        streamed(saved(content))


def test_a_broken_character_and_a_hole_harm_no_other_line_of_a_log():
    content = TEXT.encode() + "€".encode()[:2] + bytes(64) + TEXT.encode()
    assert log_text(saved(content)) == f"{TEXT}\ufffd\n{TEXT}"


@pytest.mark.parametrize("read", [read_text, log_text])
@pytest.mark.parametrize("content", [TEXT.encode("utf-16-le"), UNICODE["utf-16-le"][:-1]])
def test_utf_16_that_is_unmarked_or_cut_short_is_refused(content, read):
    with pytest.raises(InputError, match=r"^file\.csv: this is no text"):
        read(saved(content))


@pytest.mark.parametrize("content", [b"", codecs.BOM_UTF8])
def test_an_empty_file_is_read_without_a_warning(content, caplog):
    assert read_text(saved(content)) == ""
    assert not caplog.records
