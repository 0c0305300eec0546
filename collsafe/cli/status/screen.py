"""For ``--watch`` on a terminal: show the status on a screen of its own, which is drawn anew."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

from rich.console import Console
from rich.live import Live
from rich.text import Text

from collsafe.cli.status.text import Line, Tone

_STYLES = {
    Tone.PLAIN: "",
    Tone.GOOD: "bold green",
    Tone.BAD: "bold red",
    Tone.NOTABLE: "yellow",
    Tone.FAINT: "dim",
}


def styled(lines: Sequence[Line]) -> Text:
    # A ``Text`` is taken as it is, while a string would be searched for markup.
    return Text("\n").join(Text(line.text, _STYLES[line.tone]) for line in lines)


@contextlib.contextmanager
def live() -> Iterator[Callable[[Sequence[Line]], None]]:
    """Gives a function that shows lines in place of the last ones."""
    with Live(console=Console(), screen=True, auto_refresh=False) as display:
        yield lambda lines: display.update(styled(lines), refresh=True)
