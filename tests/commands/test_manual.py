"""The manual's examples work, and its pages keep up with the code."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from typer.main import get_command

import mpunet_variants as mpv
from helpers import TINY, printed, voxels_of
from mpunet_variants.cli.app import app
from mpunet_variants.settings.config_file import SECTIONS
from mpunet_variants.synthesis.phantoms import write_phantoms
from retinas import write_retinas

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
COMMANDS = get_command(app).commands


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.fixture
def files(tmp_path, monkeypatch):
    """What the examples speak of."""
    monkeypatch.chdir(tmp_path)
    write_phantoms(Path("knees"), range(4), (3, 3, 3))
    shutil.copytree("knees", "new_cohort")
    write_phantoms(Path("more_knees"), range(4, 6), (3, 3, 3))
    write_phantoms(Path("more_scans"), range(6, 8), (3, 3, 3))
    shutil.rmtree("more_scans/labels")
    shutil.copytree("knees/labels", "nnunet_predictions")
    Path("new_scans").mkdir()
    shutil.copy("knees/images/phantom_000.nii.gz", "new_scans/knee.nii.gz")
    Path("visits.csv").write_text("case,subject,visit\n" + "".join(f"phantom_00{n},{n // 2},{n}\n" for n in range(4)))
    write_retinas(Path("retinas"), range(3))


def names_after(code):
    names = {}
    exec("\n".join(code), names)
    return names


def test_the_python_examples_run(files):
    names = names_after(blocks(DOCS / "python.md", "python"))
    np.testing.assert_array_equal(names["labels"], voxels_of(names["paths"]["knee"]))
    assert names["probabilities"].shape == (*names["scan"].shape, 5)
    assert names["scores"]["label"].tolist() == names["measures"]["label"].tolist() == [1, 2, 3, 4]
    assert Path("comparison/report.html").is_file()


def test_the_example_architecture_builds():
    model = names_after(blocks(DOCS / "networks.md", "python"))["model"]
    assert model.output_shape == (None, None, None, 3)
    assert [layer.filters for layer in model.layers if hasattr(layer, "filters")] == [16, 16, 16, 16, 3]


def test_the_notebook_runs(tmp_path, monkeypatch):
    """On coarser phantoms, for fewer steps."""
    monkeypatch.chdir(tmp_path)
    cells = json.loads((ROOT / "examples/in_memory.ipynb").read_text())["cells"]
    first, *others = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    names = names_after([first, "STEPS, VOXEL_MM = 10, (3, 3, 3)", *others])
    assert names["labels"].shape == names["scan"].shape
    assert names["scores"]["name"].tolist() == names["measures"]["name"].tolist() == list(names["CLASSES"].values())


def test_the_commands_run_and_name_the_next_step(files):
    """In the manual's order, with tiny networks and budgets. Clusters, the demo and benchmarks are only parsed.

    The tutorial needs whole knees, and has its own test.
    """
    order = re.findall(r"^\| \[.*?\]\((docs/\w+\.md)\)", PAGES[0].read_text(), re.MULTILINE)
    assert sorted(ROOT / page for page in order) == PAGES[1:]
    lines = [
        (page, line)
        for page in ["README.md", *order]
        for line in re.findall(r"^(?:bin/)?mpv (.*)", "".join(blocks(ROOT / page, "sh")), re.MULTILINE)
    ]
    extra = {"init-project": [f"--set={key}={TINY[key]}" for key in ("width", "levels")], "cv": ["--folds=2"]}
    for page, line in lines:
        name, *words = shlex.split(re.sub(r"--minutes [\d.]+", "--steps 10", line), comments=True)
        context = COMMANDS[name].make_context(name, words + extra.get(name, []))
        if name != "demo" and "--cluster" not in words and page not in ("docs/benchmarks.md", "docs/tutorial.md"):
            assert "Next" in printed(COMMANDS[name].invoke, context).splitlines()[-1], line
    assert {line.split()[0] for _, line in lines} == set(COMMANDS)


def test_every_command_has_a_valid_example_and_a_python_call():
    for name, command in COMMANDS.items():
        example = shlex.split(command.epilog.removeprefix("Example: mpv "))
        assert command.make_context(name, example[1:]).info_name == example[0]
        assert callable(getattr(mpv, name.replace("-", "_")))


def test_every_setting_and_package_is_described():
    page = (DOCS / "settings.md").read_text()
    listed = dict(re.findall(r"^\| `(\w+)` \| [^|]* \| (.*) \|$", page, re.MULTILINE))
    assert listed == {name: f.description for section in SECTIONS.values() for name, f in section.model_fields.items()}
    packages = {path.parent.name for path in (ROOT / "mpunet_variants").glob("*/__init__.py")}
    assert set(re.findall(r"^\| `(\w+)/`", (DOCS / "architecture.md").read_text(), re.MULTILINE)) == packages


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / (target or page.name)
            assert path.exists(), f"{page.name}: {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], page.name
