"""A progress bar for long jobs, shown only in a terminal or a notebook."""

from typing import TYPE_CHECKING

from daskhoals.kernels.compilation_notice import is_interactive_session

if TYPE_CHECKING:
    from tqdm import tqdm

DELAY_SECONDS = 1.0  # A bar for a shorter job would only flicker.


def create_progress_bar(total: int, description: str) -> tqdm:
    """Create a bar of ``total`` steps, to use as a context manager."""
    from tqdm.auto import tqdm

    return tqdm(
        total=total,
        desc=description,
        disable=not is_interactive_session(),
        delay=DELAY_SECONDS,
        leave=False,
    )
