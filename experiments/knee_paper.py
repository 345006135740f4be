"""The knee paper's study on one of its cohorts: five cores at 1, 3 and 6 views, by five-fold cross-validation.

    knee_paper.py {oai,ccbr,lira} DATA_DIR PROJECT_DIR [--labels VALUE...] [--cluster slurm --jobs N --job KEY=VALUE]

We have not run this on those cohorts. Each of its 75 trainings took the authors 14 to 93 hours on a GPU; started
again, it continues. The paper gives no label values: --labels takes yours, in the order of the classes below, and
is 1, 2, ... by default. Repeat scans of one person need a subjects.csv in DATA_DIR.
"""

import argparse
from pathlib import Path

import pandas as pd

import mpunet_variants as mpv
from mpunet_variants.settings.config_file import parse_overrides

TIBIAL = ["medial tibial cartilage", "lateral tibial cartilage"]
FEMORAL = ["medial femoral cartilage", "lateral femoral cartilage"]
CLASSES = {
    "oai": [*TIBIAL, *FEMORAL, "patellar cartilage", "lateral meniscus", "medial meniscus"],
    "ccbr": [TIBIAL[0], FEMORAL[0]],
    "lira": [*TIBIAL, *FEMORAL, "tibia"],
}
CORES = ["unet", "unet2plus", "unet3plus", "unet2plus-ds", "unet3plus-ds"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cohort", choices=CLASSES)
    parser.add_argument("data", type=Path)
    parser.add_argument("project", type=Path)
    parser.add_argument("--labels", type=int, nargs="+")
    parser.add_argument("--models", nargs="+", default=CORES)
    parser.add_argument("--views", type=int, nargs="+", default=[1, 3, 6])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--cluster")
    parser.add_argument("--jobs", type=int, default=4)
    parser.add_argument("--job", action="append", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()

    names = CLASSES[args.cohort]
    values = args.labels or range(1, len(names) + 1)
    if len(values) != len(names):
        parser.error(f"--labels needs {len(names)} values, for: {', '.join(names)}")
    if not (args.project / "config.yaml").exists():
        settings = {"classes": dict(zip(values, names, strict=True))} | parse_overrides(args.set)
        mpv.init_project(args.project, args.data, preset="paper", settings=settings)
    cluster = args.cluster and mpv.Cluster(args.cluster, args.jobs, dict(job.partition("=")[::2] for job in args.job))
    mpv.cv(args.project, models=args.models, views=args.views, cluster=cluster)

    ours = pd.read_csv(args.project / "cv/tables/summary.csv")[["model", "views", "dice"]]
    published = pd.read_csv(Path(__file__).with_name("knee_paper_published.csv"))
    table = ours.merge(published[published["cohort"] == args.cohort].drop(columns="cohort"), how="left")
    table.to_csv(args.project / "cv/against_paper.csv", index=False)
    print(table.to_string(index=False))


if __name__ == "__main__":
    try:
        main()
    except mpv.MpvError as error:
        raise SystemExit(f"Error: {error}") from None
