"""A comparison's tables and chart."""

from statistics import median

LIMIT = "the machine's limit"
_COLUMNS = {
    "items": "Items/s",
    "plain": "Epoch, img/s",
    "augmented": "Augmented, img/s",
    "cold": "Cold disk, img/s",
    "convert": "Converting, s",
    "disk": "Disk, MiB",
    "memory": "Memory, MiB",
}


def rounded(value):
    """To three digits."""
    value = float(f"{value:.3g}")
    return f"{value:,.0f}" if value >= 100 else f"{value:g}"


def _cell(kind, values):
    if not values:
        return ""
    middle = median(values)
    spread = f" ±{50 * (max(values) - min(values)) / middle:.0f}%" if len(values) > 1 else ""
    return rounded(middle / 2**20 if kind in ("disk", "memory") else middle) + spread


def epochs_to_repay(corpus, name, baseline):
    """Augmented epochs after which converting has saved time, against reading the source as it is."""
    own, usual = (corpus["libraries"].get(one, {}) for one in (name, baseline))
    if name in (baseline, LIMIT) or not (
        own.get("convert") and own.get("augmented") and usual.get("augmented")
    ):
        return ""
    saved = corpus["count"] / median(usual["augmented"]) - corpus["count"] / median(own["augmented"])
    return f"{median(own['convert']) / saved:.2g}" if saved > 0 else "never"


def tables(run):
    versions = ", ".join(f"{name} {own}" for name, own in run["versions"].items())
    lines = [f"{run['machine']}; {versions}.", f"Medians of {run['rounds']} rounds, ± half their range."]
    lines += [f"{name} is missing." for name in run["missing"]]
    for title, corpus in run["corpora"].items():
        libraries, baseline = corpus["libraries"], "torchvision" if title == "photos" else "Hugging Face"
        kinds = [kind for kind in _COLUMNS if any(own.get(kind) for own in libraries.values())]
        head = [
            f"{title[0].upper()}{title[1:]}, {corpus['count']:,} images",
            *map(_COLUMNS.get, kinds),
            "Epochs to repay",
        ]
        rows = [head, ["---"] * len(head)]
        for name, own in libraries.items():
            cells = [
                "" if (name, kind) == (LIMIT, "memory") else _cell(kind, own.get(kind)) for kind in kinds
            ]
            rows.append([name, *cells, epochs_to_repay(corpus, name, baseline)])
        lines += ["", *(f"| {' | '.join(row)} |" for row in rows)]
        lines += [
            f"\n{name} failed at {cause}"
            for name, own in libraries.items()
            for cause in own.get("failed", ())
        ]
    return "\n".join(lines) + "\n"


def draw(run, path):
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained", facecolor="white")
    figure.suptitle(
        "Images a second in a shuffled epoch with a random crop, a flip and normalising", fontweight="bold"
    )
    axes = figure.subplots(1, len(run["corpora"]), squeeze=False)[0]
    for axis, (title, corpus) in zip(axes, run["corpora"].items(), strict=True):
        rates = {name: own["augmented"] for name, own in corpus["libraries"].items() if own.get("augmented")}
        names = sorted(rates.keys() - {LIMIT}, key=lambda name: median(rates[name]))
        middles = [median(rates[name]) for name in names]
        colours = ["#e8590c" if name.startswith("fastimg") else "#adb5bd" for name in names]
        axis.bar_label(
            axis.barh(names, middles, color=colours), list(map(rounded, middles)), padding=3, fontsize=8
        )
        axis.set(title=title[0].upper() + title[1:], xticks=[], xlim=(0, 1.35 * max(middles, default=1)))
        axis.tick_params(length=0, labelsize=9)
        axis.spines[:].set_visible(False)
    with matplotlib.rc_context({"svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None, dpi=120)
