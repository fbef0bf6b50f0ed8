"""A message that explains the delay when a process first has to compile a kernel."""

import logging
import sys

from numba.core.event import Event, Listener

MESSAGE = "daskhoals is compiling its kernels, which takes a few seconds. They will be cached."

logger = logging.getLogger(__name__)


def is_interactive_session() -> bool:
    """Return whether standard error is a terminal or a notebook."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel") or (sys.stderr is not None and sys.stderr.isatty())


class CompilationNotice(Listener):
    """Logs the message once per process, and also prints it in an interactive session."""

    has_notified = False

    def on_start(self, event: Event) -> None:
        """Handle a ``numba:compile`` event, which numba does not emit for a cache hit."""
        module_name = event.data["dispatcher"].py_func.__module__ or ""
        if self.has_notified or not module_name.startswith("daskhoals."):
            return
        self.has_notified = True
        logger.info(MESSAGE)
        if is_interactive_session():
            from tqdm import tqdm

            tqdm.write(MESSAGE, file=sys.stderr)  # Unlike print, this redraws open progress bars.

    def on_end(self, event: Event) -> None:
        """Do nothing."""
