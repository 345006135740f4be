"""The tutorial's commands, on scans painted from a knee phantom, with a reader's work in between."""

import re
import shlex
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from scipy import ndimage
from typer.main import get_command

import knee_phantom
import mpunet_variants as mpv
from helpers import printed, save
from mpunet_variants.cli.app import app

TUTORIAL = Path(__file__).parents[2] / "docs/tutorial.md"
BRIGHTNESS = np.array([45, 12, 100, 12, 100, 12, 100, 25.0])  # like DESS: soft tissue, then the labels


def test_the_tutorial_leads_from_scans_to_endpoints(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labels, affine, *_ = knee_phantom.knee()
    for seed in range(3):
        noise = np.random.default_rng(seed).normal(0, 4, labels.shape)
        image = np.abs(ndimage.gaussian_filter(BRIGHTNESS[labels], 0.5) + noise).astype(np.int16)
        save(Path(f"scans/knee_{seed}.nii.gz"), image, affine)
    commands = get_command(app).commands
    for line in re.findall(r"^mpv (.*)", "".join(re.findall(r"```sh\n(.*?)```", TUTORIAL.read_text(), re.S)), re.M):
        name, *words = shlex.split(re.sub(r"--minutes [\d.]+", "--steps 8", line))
        if name == "add":
            nib.save(knee_phantom.image(), "drafts/knee_0.nii.gz")
            Path("drafts/review.csv").write_text("case,verdict\nknee_1,accept\n")
        assert "Next" in printed(commands[name].invoke, commands[name].make_context(name, words)).splitlines()[-1]
    run = mpv.info("adapted").run
    assert (run.labelled, run.unlabelled) == (2, 1)
    regions = pd.read_csv("knees_regions.csv").set_index(["region", "case"])
    assert regions.loc["MT", "side"].tolist() == ["right"] * 3
    assert (regions.loc["MT", "ThCcAB_mm"] - knee_phantom.MEDIAL_MM).abs().max() < 1
