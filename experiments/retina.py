"""Retinal vessels: the BUSU-Net paper's protocol on DRIVE, and the same scores on CHASE_DB1.

    retina.py drive DRIVE_DIR WORK_DIR --preset paper --models bcdu-d3 light-busu busu
    retina.py chase CHASE_DIR WORK_DIR --minutes 20 [--models NAME...]

DRIVE_DIR is as distributed: training/ and test/, each with images/, 1st_manual/ and mask/. We have not run this on
DRIVE; under `paper` it needs a GPU. CHASE_DIR holds Image_01L.jpg and Image_01L_1stHO.png, in any folders; children
1 to 10 train, and 11 to 14 test. CHASE_DB1 has no masks, so the field of view is the largest region whose red is above
20 of 255, with its holes filled. Training uses no masks, as in the paper. Started again, it continues.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from scipy import ndimage

import mpunet_variants as mpv
from mpunet_variants.cohort.discovery import child, scans_in
from mpunet_variants.settings.config_file import parse_overrides
from mpunet_variants.support.provenance import OutputFolder
from mpunet_variants.support.tables import table_bytes

RED_INSIDE = 20
DRIVE_ROWS = (9, 573)  # those that the paper's patches come from


def drive(data, work):
    """Return the training pairs, the test images, and the folders of the test labels and masks."""

    def folder(part, name):
        found = (parent := child(data, part)) and child(parent, name)
        if not found:
            raise mpv.MpvError(f"{data / part / name} is missing. Give the folder that DRIVE unpacks to.")
        return found

    def by_number(part, name):
        return {case.partition("_")[0]: path for case, path in scans_in(folder(part, name))}

    labels = by_number("training", "1st_manual")
    pairs = [(path, labels[number]) for number, path in by_number("training", "images").items()]
    return pairs, [folder("test", "images")], folder("test", "1st_manual"), folder("test", "mask")


def chase(data, work):
    labels = {path.name[:9]: path for path in data.rglob("Image_*_1stHO.png")}
    pairs = [(path, labels[path.stem]) for path in sorted(data.rglob("Image_*.jpg"))]
    tests = [(image, truth) for image, truth in pairs if int(image.stem[6:8]) > 10]
    for folder in ("references", "fields"):
        (work / folder).mkdir(parents=True, exist_ok=True)
    for image, truth in tests:
        (work / "references" / truth.name).write_bytes(truth.read_bytes())
        regions = ndimage.label(np.asarray(Image.open(image))[..., 0] > RED_INSIDE)[0]
        inside = ndimage.binary_fill_holes(regions == np.bincount(regions[regions > 0]).argmax())
        Image.fromarray(inside).save(work / "fields" / f"{image.stem}.png")
    return (
        [pair for pair in pairs if pair not in tests],
        [image for image, _ in tests],
        work / "references",
        work / "fields",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("set", choices=["drive", "chase"])
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--models", nargs="+", default=["unet"])
    parser.add_argument("--preset", default="fast")
    parser.add_argument("--minutes", type=float)
    parser.add_argument("--set", dest="settings", action="append", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()

    work = args.work.resolve()
    pairs, tests, references, masks = {"drive": drive, "chase": chase}[args.set](args.data.resolve(), work)
    rows = [{"case": i.stem, "image": str(i), "labels": str(t)} for i, t in pairs]
    OutputFolder(work).write("training.csv", table_bytes(rows))
    settings = {"patch_rows": DRIVE_ROWS} if (args.set, args.preset) == ("drive", "paper") else {}
    settings |= parse_overrides(args.settings)
    for model in args.models:
        project = work / "projects" / model
        if not (project / "config.yaml").exists():
            mpv.init_project(project, work / "training.csv", model=model, preset=args.preset, settings=settings)
        mpv.train(project, minutes=args.minutes)
        mpv.predict(project, tests, work / "predictions" / model, probabilities=True)
        mpv.evaluate(work / "predictions" / model, references, work / "scores" / model, masks=masks)
    mpv.compare([work / "scores" / model for model in args.models], work / "report", overwrite=True)
    table = pd.read_csv(work / "report/tables/pooled.csv").drop(columns=["views", "label", "name"])
    published = pd.read_csv(Path(__file__).with_name("retina_published.csv"))
    table = table.merge(published[published["set"] == args.set].drop(columns="set"), how="left")
    table.to_csv(work / "against_paper.csv", index=False)
    print(table.round(4).to_string(index=False))


if __name__ == "__main__":
    try:
        main()
    except mpv.MpvError as error:
        raise SystemExit(f"Error: {error}") from None
