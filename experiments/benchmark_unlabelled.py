"""What unlabelled scans add to a few labelled ones or to the ready model, and whether `label_next` beats chance.

    benchmark_unlabelled.py few TRAIN_DIR TEST_DIR WORK_DIR --subjects 3 --draw 0 --minutes 30 [--without]
    benchmark_unlabelled.py next TRAIN_DIR TEST_DIR WORK_DIR --subjects 3 --draw 0 --minutes 3
    benchmark_unlabelled.py adapt TRAIN_DIR TEST_DIR WORK_DIR --minutes 10

Both folders hold images/ and labels/ of different subjects, and TRAIN_DIR a subjects.csv. Only the drawn subjects'
labels are used; `adapt` uses none, and scores the three cartilages, labelled 1 to 3. Run it again to continue.
"""

import argparse
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd

import mpunet_variants as mpv

KNEE, CARTILAGES = "builtin:knee", {1: 2, 2: 4, 3: 6}


def report(title, model, test, values=None):
    """Plain NumPy, so that the toolkit does not mark its own work. `values` has the model's for each reference's."""
    segmenter, dice = mpv.Segmenter(model), []
    values = values or {value: value for value in segmenter.settings.data.classes}
    for path in sorted((test / "images").iterdir()):
        found, reference = segmenter.predict(path).to_array(), np.asarray(nib.load(test / "labels" / path.name).dataobj)
        pairs = [(reference == theirs, found == ours) for theirs, ours in values.items()]
        dice.append([2 * np.sum(a & b) / (a.sum() + b.sum()) for a, b in pairs])
    by_class, run = np.mean(dice, axis=0).round(3).tolist(), segmenter.manifest.run
    print(f"{title}: Dice {np.mean(dice):.4f} {by_class}; {run.steps} steps, {run.unlabelled} unlabelled", flush=True)


def drawn(args):
    """Every case, and the subjects in this draw's order. Those with the most scans come first."""
    cases = pd.read_csv(args.train / "subjects.csv")
    for column, folder in (("image", "images"), ("labels", "labels")):
        cases[column] = [args.train.resolve() / folder / f"{case}.nii.gz" for case in cases["case"]]
    counts = cases["subject"].value_counts()
    return cases, sorted(np.random.default_rng(args.draw).permutation(sorted(counts.index)), key=lambda s: -counts[s])


def trained(name, cases, subjects, args, *, pool=False):
    project, table, known = args.work / name, args.work / f"{name}.csv", cases["subject"].isin(subjects)
    if not project.exists():
        cases[known].to_csv(table, index=False)
        others = cases["image"][~known] if pool else []
        mpv.init_project(project, table, unlabelled=others, subjects=args.train / "subjects.csv")
    report(name, mpv.train(project, minutes=args.minutes), args.test)
    return project


def few(args):
    cases, order = drawn(args)
    trained("without" if args.without else "with", cases, order[: args.subjects], args, pool=not args.without)


def choose(args):
    """As many subjects again, chosen by `label_next` or at random. Each model starts from nothing."""
    cases, order = drawn(args)
    first, count = order[: args.subjects], args.subjects
    rest = cases[~cases["subject"].isin(first)]
    mpv.predict(trained("first", cases, first, args), rest["image"], args.work / "predicted")
    turns = pd.read_csv(args.work / "predicted/qc.csv").merge(rest, on="case").sort_values("label_next")
    trained("chosen", cases, [*first, *turns["subject"][:count]], args)
    trained("random", cases, order[: 2 * count], args)


def adapt(args):
    if not (project := args.work / "adapted").exists():
        mpv.init_project(project, unlabelled=args.train / "images")
    report("adapted", mpv.train(project, minutes=args.minutes, init_from=KNEE), args.test, CARTILAGES)
    report(KNEE, KNEE, args.test, CARTILAGES)


if __name__ == "__main__":
    studies = {"few": few, "next": choose, "adapt": adapt}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("study", choices=studies)
    for argument in ("train", "test", "work"):
        parser.add_argument(argument, type=Path)
    parser.add_argument("--minutes", type=float, required=True)
    parser.add_argument("--subjects", type=int, default=3)
    parser.add_argument("--draw", type=int, default=0)
    parser.add_argument("--without", action="store_true", help="leave the unlabelled scans out")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    studies[arguments.study](arguments)
