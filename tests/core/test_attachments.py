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
