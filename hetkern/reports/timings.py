"""The chart of a benchmark."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.ticker import FuncFormatter, NullFormatter

from hetkern.reports.figures import picture

_PEER_COLOURS = ["#d9822b", "#b3452f", "#8a8f98", "#6b5b95"]
_OUR_COLOURS = ["#1f6fb2", "#7db4dc", "#2a9d8f"]


def draw_timings(milliseconds: Mapping[str, Mapping[str, float]], title: str, path: Path) -> None:
    """A group of bars for each workload and a bar for each contender, with its time over the first's."""
    names = list(dict.fromkeys(name for times in milliseconds.values() for name in times))
    ours, peers = iter(_OUR_COLOURS * len(names)), iter(_PEER_COLOURS * len(names))
    colours = {name: next(ours if name.startswith("hetkern") else peers) for name in names}
    lines = sum(len(times) + 1 for times in milliseconds.values())
    with picture(path, 9, 1.5 + 0.19 * lines) as figure:
        axes, line, middles, bars = figure.subplots(), 0, [], {}
        for times in milliseconds.values():
            first = next(iter(times.values()))
            for nth, (name, time) in enumerate(times.items()):
                bars[name] = axes.barh(line + nth, time, 0.9, color=colours[name])
                ratio = f"  ({_number(time / first)}x)" if nth else ""
                axes.bar_label(bars[name], [f"{_number(time)}{ratio}"], padding=3, fontsize=8)
            middles.append(line + (len(times) - 1) / 2)
            line += len(times) + 1
        every = [time for times in milliseconds.values() for time in times.values()]
        axes.set(xscale="log", xlim=(min(every) / 2, max(every) * 4), ylim=(line - 1, -1), title=title)
        axes.set_xlabel("milliseconds (log scale, shorter is better)")
        axes.set_yticks(middles, list(milliseconds))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: _number(x)))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.grid(axis="x")
        figure.legend(bars.values(), bars, loc="outside lower center", ncols=min(len(bars), 5))  # type: ignore[call-overload]


def _number(x: float) -> str:
    return f"{x:,.0f}" if x >= 100 else f"{x:.3g}"
