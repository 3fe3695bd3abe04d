"""What `lplb replay` found, as text, JSON and a plot."""

import json
import math
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

from lplb_ext.cli.files import replacing
from lplb_ext.placement.rebalance import Cluster

_PLOT_FORMATS = (".png", ".svg", ".pdf")
_STYLES = ("#999999", "o-"), ("#E69F00", "s-"), ("#D55E00", "x--"), ("#0072B2", "o-")


def check_can_plot(path: Path) -> None:
    if path.suffix.lower() not in _PLOT_FORMATS:
        raise ValueError(f"{path}: needs to end in one of {', '.join(_PLOT_FORMATS)}")
    if not find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib: pip install 'lplb-ext[plot]'")


class Report:
    def __init__(
        self, name: str, cluster: Cluster, experts: int, users_placement: bool, notes: list[str]
    ) -> None:
        self.name, self.cluster, self.experts, self.notes = name, cluster, experts, notes
        base = "your placement" if users_placement else "EPLB's placement"
        self.labels = {
            "even": f"{base}, even split",
            "barrier": f"{base}, barrier solver",
            "exact": f"{base}, exact plan",
            "placed_exact": "lplb-ext placement, exact plan",
        }
        self.layers: list[int] = []
        self._means: list[Tensor] = []
        self._worsts: list[Tensor] = []

    def add(self, layer: int, imbalances: Tensor) -> None:
        """`imbalances` is (methods, batches). NaN stands for a method that could not run."""
        self.layers.append(layer)
        self._means.append(imbalances.mean(1))
        self._worsts.append(imbalances.amax(1))

    def as_text(self) -> str:
        if not self.layers:
            return "\n".join(self.notes)
        lines = [self._title(), "", f"{'imbalance (peak / mean)':<34}{'mean':>7}{'worst':>8}"]
        results = self._results()
        for label, (mean, worst, _) in zip(self.labels.values(), results, strict=True):
            figures = "  past its limits" if math.isnan(mean) else f"{mean:7.3f}{worst:8.3f}"
            lines.append(f"{label:<34}{figures}")
        exact, placed = (1 - mean / results[0][0] for mean, _, _ in results[2:])
        lines += [
            "",
            f"Against the even split, the busiest rank gets {_change(exact)} picks with the",
            f"exact plan, and {_change(placed)} with the lplb-ext placement too.",
        ]
        return "\n".join(lines + self.notes)

    def as_json(self) -> str:
        def number(value: float) -> float | None:
            return None if math.isnan(value) else round(value, 6)

        methods = {
            key: {
                "label": label,
                "mean": number(mean),
                "worst": number(worst),
                "by_layer": list(map(number, means)),
            }
            for (key, label), (mean, worst, means) in zip(
                self.labels.items(), self._results(), strict=False
            )
        }
        sizes = {"experts": self.experts, **self.cluster._asdict()}
        return json.dumps(
            {**sizes, "layers": self.layers, "imbalance": methods, "notes": self.notes}
        )

    def plot(self, path: Path) -> None:
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

        figure = Figure(figsize=(9, 4.2), dpi=110, layout="constrained")
        axes = figure.subplots()
        for label, (mean, _, means), (color, form) in zip(
            self.labels.values(), self._results(), _STYLES, strict=True
        ):
            if not math.isnan(mean):
                axes.plot(
                    self.layers,
                    means,
                    form,
                    color=color,
                    label=f"{label}: {mean:.3f}",
                    ms=3.5,
                    lw=1.2,
                )
        axes.set_title(self._title(), parse_math=False, fontsize=10)
        axes.set(xlabel="layer", ylabel="imbalance (busiest rank / mean)")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.25)
        figure.legend(loc="outside lower center", ncols=2, frameon=False)
        with replacing(path) as draft:
            figure.savefig(draft)

    def _title(self) -> str:
        slots, _, nodes, ranks = self.cluster
        spare = slots - self.experts
        title = f"{self.name}: {self.experts} experts, {spare} spare slots, {ranks} ranks"
        return title + (f", groups kept inside {nodes} nodes" if nodes > 1 else "")

    def _results(self) -> list[tuple[float, float, list[float]]]:
        """For each method: the mean over the layers, the worst batch, and each layer's mean."""
        if not self.layers:
            return []
        means, worsts = torch.stack(self._means, 1), torch.stack(self._worsts, 1)
        return list(
            zip(means.mean(1).tolist(), worsts.amax(1).tolist(), means.tolist(), strict=True)
        )


def _change(saved: float) -> str:
    return f"{abs(saved):.1%} {'more' if saved < -0.0005 else 'fewer'}"
