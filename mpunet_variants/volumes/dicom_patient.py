"""Tell DICOM scans of one patient from another's, without handing out the patient's ID."""

import hashlib
import re
import warnings
from pathlib import Path

from mpunet_variants.volumes.reading import split_name

_PLACEHOLDER = re.compile(r"0*|x+|anon(ym(ous|i[sz]ed)?)?(patient|id)?|unknown|none|null|na|noid|removed|deidentified")


def patient_digest(scan: Path) -> str:
    """A digest of the patient ID of a DICOM file or series; empty for other scans, and for a placeholder.

    For comparing only. It must never be written out, since a short ID can be found from it by trial.
    """
    files = sorted(scan.iterdir()) if scan.is_dir() else [scan]
    for file in files:
        if split_name(file.name)[1] not in ("", ".dcm") or file.name.startswith(".") or file.name == "DICOMDIR":
            continue
        import pydicom  # Deferred: most cohorts have no DICOM.

        try:
            with warnings.catch_warnings(action="ignore"):  # they can quote the ID
                header = pydicom.dcmread(file, stop_before_pixels=True, specific_tags=["PatientID"])
                patient = str(header.get("PatientID") or "").strip().casefold()
        except Exception:  # not DICOM, or damaged, which reading the scan reports
            continue
        is_placeholder = _PLACEHOLDER.fullmatch(re.sub(r"[\W_]", "", patient))
        return "" if is_placeholder else hashlib.sha256(patient.encode()).hexdigest()
    return ""
