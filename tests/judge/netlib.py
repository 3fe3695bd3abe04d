"""Reads an MPS file as a standard-form LP: min c @ x + offset, A @ x = b, x >= 0."""

import csv
import gzip
import tempfile
from pathlib import Path

import highspy
import numpy as np
from scipy.sparse import csc_array


def _read(path: Path) -> highspy.HighsLp:
    text = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    highs = highspy.Highs()
    highs.setOptionValue("output_flag", False)
    with tempfile.TemporaryDirectory() as folder:
        plain = Path(folder) / "model.mps"
        plain.write_bytes(text)
        if highs.readModel(str(plain)) == highspy.HighsStatus.kError:
            raise ValueError(f"{path} is not a readable MPS file")
    return highs.getLp()


def standard_form(path: Path):
    """Dense (A, b, c, offset) such that c @ x + offset is the file's objective.

    Fixed variables are substituted. There is no other presolve: empty and dependent rows stay.
    """
    lp = _read(path)
    if lp.sense_ != highspy.ObjSense.kMinimize:
        raise ValueError(f"{path} is not a minimisation")
    rows, stored = lp.num_row_, lp.a_matrix_
    matrix = csc_array((stored.value_, stored.index_, stored.start_), shape=(rows, lp.num_col_))

    # Each row's value becomes a variable, so all limits are bounds and the rows read a @ v = 0.
    a = np.hstack([matrix.toarray(), -np.eye(rows)])
    c = np.concatenate([lp.col_cost_, np.zeros(rows)])
    lower = np.concatenate([lp.col_lower_, lp.row_lower_])
    upper = np.concatenate([lp.col_upper_, lp.row_upper_])
    has_lower, has_upper = np.isfinite(lower), np.isfinite(upper)
    free, kept = ~has_lower & ~has_upper, lower != upper

    # v = origin + sign * x. A free variable gets a second, negated column.
    origin = np.where(has_lower, lower, np.where(has_upper, upper, 0.0))
    sign = np.where(has_upper & ~has_lower, -1.0, 1.0)
    b, offset = -(a @ origin), float(lp.offset_ + c @ origin)
    a = np.hstack([(a * sign)[:, kept], -a[:, free]])
    c = np.concatenate([(c * sign)[kept], -c[free]])

    # A variable with two bounds gets a row x + slack = upper - lower.
    boxed = np.flatnonzero((has_lower & has_upper)[kept])
    count = len(boxed)
    box_rows = np.zeros((count, len(c)))
    box_rows[np.arange(count), boxed] = 1
    a = np.block([[a, np.zeros((rows, count))], [box_rows, np.eye(count)]])
    b = np.concatenate([b, (upper - lower)[kept][boxed]])
    return a, b, np.concatenate([c, np.zeros(count)]), offset


def netlib(data: Path):
    """Each file's name, (A, b, c), offset, and HiGHS's objective, or None if it is infeasible."""
    with open(data / "netlib" / "index.csv") as index:
        for row in csv.DictReader(index):
            *lp, offset = standard_form(data / "netlib" / row["file"])
            objective = float(row["objective"]) if row["status"] == "Optimal" else None
            yield row["file"].split(".")[0], lp, offset, objective
