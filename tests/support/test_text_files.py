import pytest

from mpunet_variants.errors import MpvError
from mpunet_variants.support.files import read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_short_table_keeps_its_one_accented_letter(tmp_path, encoding):
    for letter in "éüøßÅñíÀšµ°€":
        text = f"case;subject\r\nk1;Ren{letter}\r\n"
        (tmp_path / "subjects.csv").write_bytes(text.encode(encoding))
        assert read_text(tmp_path / "subjects.csv") == text


def test_text_that_is_cut_short_is_refused(tmp_path):
    (tmp_path / "subjects.csv").write_bytes("case".encode("utf-16")[:-1])
    with pytest.raises(MpvError, match=r"subjects\.csv is cut short"):
        read_text(tmp_path / "subjects.csv")
