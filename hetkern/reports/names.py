"""Users' names as they fit in a picture."""

import functools
import textwrap
from collections.abc import Sequence

from matplotlib import font_manager

# Matplotlib's own font has Latin, Greek, Cyrillic, Arabic and Hebrew. These add other scripts where they are installed.
_FALLBACKS = ("Noto Sans CJK JP", "Noto Sans Devanagari", "Noto Sans Thai", "Arial Unicode MS", "Microsoft YaHei")


@functools.cache
def font_families() -> list[str]:
    installed = font_manager.fontManager.get_font_names()
    return ["DejaVu Sans", *(family for family in _FALLBACKS if family in installed)]


def legible(names: Sequence[str], numbers: Sequence[int] | None = None, width: int = 24, lines: int = 1) -> list[str]:
    """Each name on at most so many lines, less its middle if need be.

    One that would look like another, or that has letters that no font here can draw, starts with its number.
    """
    drawn = ["".join(letter if _can_draw(letter) else "?" for letter in name) for name in names]
    short = [_shortened(name, width * lines) for name in drawn]
    numbered = (
        text if own == name and short.count(text) == 1 else f"#{number} {text}"
        for number, name, own, text in zip(numbers or range(len(names)), names, drawn, short, strict=True)
    )
    return [text if lines == 1 else textwrap.fill(text, width) for text in numbered]


def _shortened(name: str, most: int) -> str:
    return name if len(name) <= most else f"{name[: most // 2]}…{name[-((most - 1) // 2) :]}"


@functools.cache
def _can_draw(letter: str) -> bool:
    fonts = (font_manager.findfont(font_manager.FontProperties(family=[family])) for family in font_families())
    return letter.isprintable() and any(font_manager.get_font(font).get_char_index(ord(letter)) for font in fonts)
