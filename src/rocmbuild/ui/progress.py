"""Choose the view that suits stderr."""

import contextlib
from collections.abc import Iterator

from rocmbuild.events import Listener
from rocmbuild.ui.messages import is_terminal
from rocmbuild.ui.plain import PlainView


@contextlib.contextmanager
def watching() -> Iterator[Listener]:
    if not is_terminal():
        yield PlainView()
        return
    from rich.console import Console  # Imported late: a pipe or a CI job needn't load these.
    from rich.live import Live

    from rocmbuild.ui.live import LiveView

    view = LiveView()
    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    with Live(view, console=console, refresh_per_second=4, redirect_stdout=False):
        yield view
