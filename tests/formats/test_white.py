import numpy as np
import pytest
from PIL import Image as Pillow

from mpunet_variants.formats.labels import load_labels, open_labels, white_value

SQUARE = np.pad(np.ones((4, 5), np.uint8), 3)
PIXELS = {"bit": SQUARE > 0, "byte": SQUARE * 255, "black": SQUARE * 0, "grey": SQUARE * 7}


def opened(folder, kind):
    Pillow.fromarray(PIXELS[kind]).save(folder / f"{kind}.png")
    return open_labels(folder / f"{kind}.png")


@pytest.mark.parametrize(
    ("kinds", "ignore", "white"),
    [
        (["bit", "black"], None, 1),
        (["bit", "byte"], None, 255),
        (["bit", "byte"], 255, None),
        (["byte", "grey"], None, None),
        (["black"], None, None),
    ],
)
def test_black_and_white_pictures_share_one_white(tmp_path, kinds, ignore, white):
    assert white_value([opened(tmp_path, kind) for kind in kinds], ignore) == white


@pytest.mark.parametrize(
    ("kind", "classes", "ignore", "value"),
    [("bit", [255], None, 255), ("byte", [1], None, 1), ("byte", [1], 255, 255), ("byte", [1, 2], None, 255)],
)
def test_white_is_spelt_as_the_only_class(tmp_path, kind, classes, ignore, value):
    assert load_labels(opened(tmp_path, kind), dict.fromkeys(classes, "vessel"), ignore).counts() == {value: 20}


def test_a_picture_is_decoded_once_unless_it_changes(tmp_path, monkeypatch):
    source = opened(tmp_path, "byte")
    with monkeypatch.context() as patch:
        patch.delattr(Pillow, "open")
        assert load_labels(source).counts() == {255: 20}
    Pillow.fromarray(PIXELS["grey"]).save(source.path)
    assert load_labels(source).counts() == {7: 20}
