"""Parameter descriptions that several public functions have in common."""

import re
from collections.abc import Callable

# An unindented line of a dedented numpydoc section, with the indented lines below it.
_ENTRY = re.compile(r"^(\w+) : .*(?:\n+ +.*)*", re.MULTILINE)
_PLACEHOLDER = re.compile(r"^\$\w+(?: \$\w+)*$", re.MULTILINE)


def share_parameters[T](entries: str) -> Callable[[T], T]:
    """Return a decorator that expands each docstring line of the form ``$name $name``.

    `entries` has one unindented numpydoc entry for each name.
    """
    entry_by_name = {match[1]: match[0] for match in _ENTRY.finditer(entries)}

    def expand_line(line: re.Match[str]) -> str:
        return "\n".join(entry_by_name[word[1:]] for word in line[0].split())

    def expand_docstring(function: T) -> T:
        if function.__doc__:  # The option -OO removes docstrings.
            function.__doc__ = _PLACEHOLDER.sub(expand_line, function.__doc__)
        return function

    return expand_docstring
