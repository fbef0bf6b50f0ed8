"""The lookup of the codes of IDs that a caller passes."""

from bisect import bisect_left
from collections.abc import Sequence
from decimal import Decimal
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from daskhoals.data.ids import (
    convert_losslessly,
    get_alternative_text,
    is_text,
    normalize_id,
    normalize_ids,
)
from daskhoals.data.label_encoding import (
    MISSING,
    combine_chunks,
    encode_labels,
    find_label_indices,
    from_index,
)
from daskhoals.errors import InputError

# Up to this many IDs, a Python loop is faster than the fixed cost of the array calls.
MAX_SCALAR_LOOKUP_COUNT = 64
# An Arrow lookup hashes all the labels, so it is used only with at least one ID per this many.
LABELS_PER_ID_LIMIT = 100
# A dict takes about 130 bytes per label in each process, so more string labels than this are
# searched by bisection, at about 5 microseconds per ID.
MAX_DICT_LABEL_COUNT = 50_000


class Vocabulary:
    """The mapping from the IDs of one mode to their codes.

    Two IDs match if they have the same canonical string, so ``7``, ``7.0``, ``"7"`` and ``b"7"``
    are one ID and ``"007"`` is another. None, NaN and the empty string match the level
    ``"(missing)"``.

    Parameters
    ----------
    labels : pandas.Index
        The sorted, distinct labels of the mode, as in ``Tensor.labels``.
    legacy : bool, default False
        Whether the labels use the string forms of older saved models.

    Examples
    --------
    >>> import pandas as pd
    >>> vocabulary = dh.data.Vocabulary(pd.Index([7, 12], name="item"))
    >>> len(vocabulary)
    2
    """

    def __init__(self, labels: pd.Index, legacy: bool = False) -> None:
        self.labels, self.legacy = labels, legacy

    def __getstate__(self) -> dict[str, object]:
        return {"labels": self.labels, "legacy": self.legacy}

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def _arrow_labels(self) -> pa.Array:
        return from_index(self.labels)

    @cached_property
    def _integer_labels(self) -> np.ndarray | None:
        return self.labels.to_numpy() if self.labels.dtype.kind in "iu" else None

    @cached_property
    def _code_by_string(self) -> dict[str, int]:
        labels = self.labels.tolist()
        if self.labels.dtype.kind in "fb":
            labels = map(normalize_id, labels)
        return dict(zip(labels, range(len(self.labels))))

    @cached_property
    def _utf8_labels(self) -> tuple[memoryview, memoryview] | None:
        """The offsets and bytes of the labels, if they are many strings in ascending order."""
        if len(self) <= MAX_DICT_LABEL_COUNT or not is_text(self._arrow_labels.type):
            return None
        labels = self._arrow_labels.cast(pa.large_string())
        if not pc.all(pc.less(labels[:-1], labels[1:])).as_py():
            return None
        _, offsets, content = labels.buffers()
        return memoryview(offsets).cast("B").cast("q")[labels.offset :], memoryview(content)

    @cached_property
    def _has_tuples(self) -> bool:
        return self._integer_labels is None and any(
            text[:1] == "(" for text in self._code_by_string
        )

    def get_code(self, label: object) -> int:
        """Look up the code of one ID.

        Parameters
        ----------
        label : object
            The ID to look up.

        Returns
        -------
        int
            The index of the ID in ``labels``, or -1 if it is unknown.

        Raises
        ------
        InputError
            If `label` is a Boolean or a tuple, and the labels are not of that type.

        Examples
        --------
        >>> import pandas as pd
        >>> vocabulary = dh.data.Vocabulary(pd.Index([7, 12], name="item"))
        >>> vocabulary.get_code("12"), vocabulary.get_code(8)
        (1, -1)
        """
        code = self._find_string(normalize_id(label, self.legacy) or MISSING)
        if code >= 0 or isinstance(label, str):
            return code
        self._check_unknown_id(label)
        if self.legacy and isinstance(label, Decimal) and len(self):
            scale = len(self.labels[-1].partition(".")[2])  # All legacy labels have the same.
            text = f"{label:.{scale}f}"
            return self._find_string(text) if Decimal(text) == label else -1
        if self._integer_labels is None and (alternative := get_alternative_text(label)):
            return self._find_string(alternative)
        return code

    def _find_string(self, text: str) -> int:
        """Return the code of the label whose canonical string is ``text``, or -1."""
        integer_labels = self._integer_labels
        if integer_labels is None:
            if self._utf8_labels is None:
                return self._code_by_string.get(text, -1)
            return _bisect_strings(*self._utf8_labels, len(self), text)
        try:
            number = integer_labels.dtype.type(int(text))
        except ValueError, OverflowError:
            return -1
        code = int(integer_labels.searchsorted(number))
        return code if code < len(integer_labels) and str(integer_labels[code]) == text else -1

    def _check_unknown_id(self, value: object) -> None:
        """Reject a Boolean mask or a nested list, which would otherwise match nothing."""
        name = self.labels.name
        if isinstance(value, bool | np.bool_) and self._find_string(str(not value)) < 0:
            raise InputError(
                f"Got the Boolean {value}, but the labels of {name!r} are values such as "
                f"{self.labels[:3].tolist()}. Pass IDs, not a Boolean mask: use ids[mask]."
            )
        if isinstance(value, tuple) and not self._has_tuples:
            raise InputError(f"Expected a flat list of ids of {name!r}, but it holds {value!r}.")

    def get_codes(self, ids: Sequence | np.ndarray | pd.Series | pd.Index) -> np.ndarray:
        """Look up the codes of several IDs.

        Parameters
        ----------
        ids : list, numpy.ndarray, pandas.Series or pandas.Index
            The IDs to look up.

        Returns
        -------
        numpy.ndarray of int64
            The index of each ID in ``labels``, or -1 where it is unknown.

        Raises
        ------
        InputError
            If `ids` is a Boolean mask or a nested sequence instead of a sequence of IDs.

        Examples
        --------
        >>> import pandas as pd
        >>> vocabulary = dh.data.Vocabulary(pd.Index([7, 12], name="item"))
        >>> vocabulary.get_codes([12, 8, 7]).tolist()
        [1, -1, 0]
        """
        if isinstance(ids, pd.Series | pd.Index):
            ids = ids.array  # Iterating over a Series would widen float32 values.
        if len(ids) <= MAX_SCALAR_LOOKUP_COUNT:
            return self._find_scalars(ids)
        column = pd.Series(ids, dtype=object if isinstance(ids, list) else None, copy=False)
        converted = convert_losslessly(column)
        if converted is None:
            return self._find_scalars(ids)
        array = combine_chunks(converted)
        normalized = normalize_ids(array, self.labels.name, "position {}".format, self.legacy)
        indices, distinct = encode_labels(normalized)
        codes = self._find_distinct(distinct)[indices]
        value_type = array.type.value_type if pa.types.is_dictionary(array.type) else array.type
        if not (
            pa.types.is_integer(value_type)
            or pa.types.is_floating(value_type)
            or is_text(value_type)
        ):
            # `get_code` validates unknown values of other types, and tries their alternative text.
            unknown = np.flatnonzero(codes < 0)
            _, first, inverse = np.unique(indices[unknown], return_index=True, return_inverse=True)
            codes[unknown] = self._find_scalars(column.array.take(unknown[first]))[inverse]
        return codes

    def _find_scalars(self, ids: Sequence | np.ndarray | pd.Series | pd.Index) -> np.ndarray:
        return np.array([self.get_code(label) for label in ids], np.int64)

    def _find_distinct(self, distinct: pa.Array) -> np.ndarray:
        """Return the codes of distinct, normalized IDs."""
        same_integers = (
            self._integer_labels is not None and distinct.type == self._arrow_labels.type
        )
        if not same_integers and len(distinct) < max(
            len(self) // LABELS_PER_ID_LIMIT, MAX_SCALAR_LOOKUP_COUNT
        ):
            return self._find_scalars(distinct.to_pylist())
        return find_label_indices(distinct, self._arrow_labels).astype(np.int64)


def _bisect_strings(offsets: memoryview, content: memoryview, count: int, text: str) -> int:
    """Return the index of `text` among `count` ascending UTF-8 strings, or -1."""

    def get_string(index: int) -> bytes:
        return content[offsets[index] : offsets[index + 1]].tobytes()

    encoded = text.encode(errors="surrogatepass")
    index = bisect_left(range(count), encoded, key=get_string)
    return index if index < count and get_string(index) == encoded else -1
