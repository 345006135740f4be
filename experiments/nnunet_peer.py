"""Predict with the 3D network that nnU-Net v2 plans for a data set. It is untrained: this is for timing only.

    nnunet_peer.py WORK_DIR plan TRAIN_DIR
    nnunet_peer.py WORK_DIR predict SCAN... [--mirroring]

benchmark.py runs this in nnU-Net's own environment.
"""

import json
import os
import shutil
import sys
from pathlib import Path

DATASET = "Dataset001_Peer"


def plan(work, source):
    import nibabel as nib
    from nnunetv2.experiment_planning.plan_and_preprocess_api import extract_fingerprints, plan_experiments

    raw, labels = work / "raw" / DATASET, sorted((source / "labels").glob("*.nii.gz"))
    for folder in ("imagesTr", "labelsTr"):
        (raw / folder).mkdir(parents=True, exist_ok=True)
    for path in labels:
        shutil.copy(path, raw / "labelsTr")
        shutil.copy(source / "images" / path.name, raw / "imagesTr" / path.name.replace(".nii", "_0000.nii"))
    classes = int(nib.load(labels[0]).get_fdata().max())
    description = {
        "file_ending": ".nii.gz",
        "numTraining": len(labels),
        "channel_names": {"0": "MR"},
        "labels": {f"c{value}" if value else "background": value for value in range(classes + 1)},
    }
    (raw / "dataset.json").write_text(json.dumps(description))
    extract_fingerprints([1], num_processes=2)
    plan_experiments([1])


def predict(work, scans, mirroring):
    import torch
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
    from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    torch.set_num_threads(len(os.sched_getaffinity(0)))
    plans = PlansManager(str(work / "preprocessed" / DATASET / "nnUNetPlans.json"))
    description = json.loads((work / "raw" / DATASET / "dataset.json").read_text())
    setup = plans.get_configuration("3d_fullres")
    architecture = setup.network_arch_class_name, setup.network_arch_init_kwargs
    imports = setup.network_arch_init_kwargs_req_import
    network = get_network_from_plans(*architecture, imports, 1, len(description["labels"]), deep_supervision=False)
    predictor = nnUNetPredictor(use_mirroring=mirroring, device=torch.device("cpu"), allow_tqdm=False)
    predictor.manual_initialization(network, plans, setup, [network.state_dict()], description, "peer", (0, 1, 2))
    (work / "out").mkdir(exist_ok=True)
    targets = [str(work / "out" / str(index)) for index in range(len(scans))]
    predictor.predict_from_files_sequential([[scan] for scan in scans], targets)


if __name__ == "__main__":
    folder, command, *rest = sys.argv[1:]
    os.environ["nnUNet_compile"] = "false"  # noqa: SIM112
    os.environ.update({f"nnUNet_{part}": f"{folder}/{part}" for part in ("raw", "preprocessed", "results")})
    if command == "plan":
        plan(Path(folder), Path(rest[0]))
    else:
        predict(Path(folder), [word for word in rest if word != "--mirroring"], "--mirroring" in rest)
