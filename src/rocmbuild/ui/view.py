"""Choose the view that suits stderr."""

import contextlib
from collections.abc import Iterator

from rocmbuild.events import Listener
from rocmbuild.ui.messages import console
from rocmbuild.ui.plain import PlainView


@contextlib.contextmanager
def watching() -> Iterator[Listener]:
    if not console.is_terminal or console.is_dumb_terminal:
        yield PlainView()
        return
    from rich.live import Live  # Here, so that a pipe or a CI job needn't load these.

    from rocmbuild.ui.live import LiveView

    view = LiveView()
    with Live(view, console=console, refresh_per_second=4, redirect_stdout=False):
        yield view
