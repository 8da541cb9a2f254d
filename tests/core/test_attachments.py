import mimetypes

import pytest

from trio_agent import File, Image


def test_an_attachment_from_a_path_has_its_name_type_and_bytes(tmp_path):
    (path := tmp_path / "cat.png").write_bytes(b"abc")
    assert Image.from_path(path) == Image(b"abc", "image/png", name="cat.png")
    assert repr(Image.from_path(path)) == "<Image cat.png: 3 bytes>"


def test_bytes_of_no_known_type_are_refused(tmp_path):
    (path := tmp_path / "mystery").write_bytes(b"abc")
    with pytest.raises(ValueError, match="needs the media_type"):
        File.from_path(path)
    assert File.from_path(path, "text/plain").media_type == "text/plain"


@pytest.mark.parametrize(
    ("name", "media_type"),
    [
        ("a.webp", "image/webp"),
        ("A.MD", "text/markdown"),
        ("a.yaml", "application/yaml"),
        ("a.wav", "audio/wav"),
        ("a.ts", "text/plain"),
    ],
)
def test_a_media_type_does_not_depend_on_the_machines_table(
    tmp_path, monkeypatch, name, media_type
):
    monkeypatch.setattr(mimetypes, "guess_type", lambda path: (None, None))
    (path := tmp_path / name).write_bytes(b"abc")
    assert File.from_path(path).media_type == media_type


def test_a_compressed_file_is_not_taken_for_its_content(tmp_path):
    (path := tmp_path / "a.csv.gz").write_bytes(b"abc")
    with pytest.raises(ValueError, match="needs the media_type"):
        File.from_path(path)


@pytest.mark.parametrize(
    ("text", "encoding", "media_type"),
    [
        ("né", "utf-8", "text/csv"),
        ("né", "utf-8-sig", "text/csv"),
        ("né", "utf-16", "text/csv"),
        ("né", "utf-32", "text/csv; charset=utf-8"),
        ("né €", "cp1252", 'Text/CSV; Charset="windows-1252"'),
        ("日本", "shift_jis", "application/json;charset=Shift_JIS"),
        ('<?xml version="1.0" encoding="ISO-8859-1"?><a>é</a>', "latin-1", "application/xml"),
    ],
)
def test_text_is_decoded_by_its_mark_or_its_declared_charset(text, encoding, media_type):
    assert File(text.encode(encoding), media_type).as_text() == text


@pytest.mark.parametrize(
    ("data", "media_type"),
    [(b"n\xe9", None), ("ab".encode("utf-16-le"), None), (b"a", "text/csv; charset=klingon")],
)
def test_text_that_does_not_decode_is_refused_by_name(tmp_path, data, media_type):
    (path := tmp_path / "a.csv").write_bytes(data)
    with pytest.raises(ValueError, match=r"Cannot decode a\.csv as .*charset="):
        File.from_path(path, media_type)


def test_a_document_whose_type_only_ends_like_text_is_not_text():
    assert File(b"\xff", "application/vnd.openxmlformats.sheet").as_text() is None
