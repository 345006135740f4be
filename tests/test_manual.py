import re
import shutil
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[1] / "docs"


@pytest.mark.parametrize("page", ["python.md", "cores.md"])
def test_the_examples_run(page, blobs, unseen, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(blobs, "knees")
    Path("new_scans").mkdir()
    shutil.copy(unseen / "images/case_50.nii.gz", "new_scans/knee.nii.gz")
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)), names)
    assert names["model"]


def test_links_lead_somewhere():
    for page in [DOCS.parent / "README.md", *DOCS.glob("*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
