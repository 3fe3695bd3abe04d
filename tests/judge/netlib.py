"""Reads Netlib's MPS files, with their own bounds or in standard form."""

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
    if highs.getLp().sense_ != highspy.ObjSense.kMinimize:
        raise ValueError(f"{path} is not a minimisation")
    return highs.getLp()


def _matrix(lp):
    stored = lp.a_matrix_
    shape = lp.num_row_, lp.num_col_
    return csc_array((stored.value_, stored.index_, stored.start_), shape=shape).toarray()


def with_bounds(path: Path):
    """`linprog`'s arguments, and the objective's offset. A row with a range stands twice."""
    lp = _read(path)
    a, lower, upper = _matrix(lp), np.array(lp.row_lower_), np.array(lp.row_upper_)
    equal = lower == upper
    above, below = np.isfinite(lower) & ~equal, np.isfinite(upper) & ~equal
    return {
        "c": np.array(lp.col_cost_),
        "A_ub": np.vstack([a[below], -a[above]]),
        "b_ub": np.concatenate([upper[below], -lower[above]]),
        "A_eq": a[equal],
        "b_eq": upper[equal],
        "bounds": np.stack([lp.col_lower_, lp.col_upper_], 1),
    }, lp.offset_


def standard_form(path: Path):
    """Dense (A, b, c), and an offset such that c @ x + offset is the file's objective.

    Fixed variables are substituted. There is no other presolve: empty and dependent rows stay.
    """
    lp = _read(path)
    rows = lp.num_row_

    # Each row's value becomes a variable, so all limits are bounds and the rows read a @ v = 0.
    a = np.hstack([_matrix(lp), -np.eye(rows)])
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
    return (a, b, np.concatenate([c, np.zeros(count)])), offset


def netlib(data: Path, read=standard_form):
    """Each file's name, program, offset, and HiGHS's objective, or None if it is infeasible."""
    with open(data / "netlib" / "index.csv") as index:
        for row in csv.DictReader(index):
            lp, offset = read(data / "netlib" / row["file"])
            objective = float(row["objective"]) if row["status"] == "Optimal" else None
            yield row["file"].split(".")[0], lp, offset, objective
