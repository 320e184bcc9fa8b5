"""The charts, drawn from saved results."""

from statistics import median

import matplotlib
from matplotlib.figure import Figure

from benchmarks.tables import factor, rounded

_OURS, _THEIRS = "#e8590c", "#adb5bd"


def recipes(results, path):
    """`results` has, for each recipe on photos, each side's images a second and their ratio."""
    figure = Figure(figsize=(8, 3.5), layout="constrained", facecolor="white")
    figure.suptitle("Unedited scripts on ImageFolder: two workers, the same batches", fontweight="bold")
    axis, places, gains = figure.subplots(), range(len(results)), [own["speed"] for own in results.values()]
    ours = axis.barh([place - 0.2 for place in places], gains, 0.4, color=_OURS)
    theirs = axis.barh([place + 0.2 for place in places], 1, 0.4, color=_THEIRS)
    labels = [f"{factor(own['speed'])}, {rounded(own['persistent'])} img/s" for own in results.values()]
    axis.bar_label(ours, labels, padding=3, fontsize=9, fontweight="bold")
    labels = [f"{rounded(own['python'])} img/s" for own in results.values()]
    axis.bar_label(theirs, labels, padding=3, fontsize=8, color="#495057")
    axis.set(yticks=places, yticklabels=results, xlim=(0, 1.3 * max(gains)))
    axis.invert_yaxis()
    names = ["fastimg run train.py", "python train.py"]
    figure.legend([ours, theirs], names, loc="outside lower center", ncols=2, frameon=False, fontsize=9)
    _save(figure, path)


def comparison(rates, path):
    """`rates` has, for each corpus, each library's images a second in each round."""
    figure = Figure(figsize=(10, 3.6), layout="constrained", facecolor="white")
    figure.suptitle(
        "Images a second in a shuffled epoch with a random crop, a flip and normalising", fontweight="bold"
    )
    for axis, (title, own) in zip(
        figure.subplots(1, len(rates), squeeze=False)[0], rates.items(), strict=True
    ):
        names = sorted(own, key=lambda name, own=own: median(own[name]))
        middles = [median(own[name]) for name in names]
        bars = axis.barh(
            names, middles, color=[_OURS if name.startswith("fastimg") else _THEIRS for name in names]
        )
        axis.bar_label(bars, list(map(rounded, middles)), padding=3, fontsize=8)
        axis.set(title=title[0].upper() + title[1:], xlim=(0, 1.35 * max(middles, default=1)))
    _save(figure, path)


def _save(figure, path):
    for axis in figure.axes:
        axis.set_xticks([])
        axis.tick_params(length=0, labelsize=9)
        axis.spines[:].set_visible(False)
    with matplotlib.rc_context({"svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None, dpi=120)
