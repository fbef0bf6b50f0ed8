"""Factorization of a string column with a hash table that reads eight bytes at a time."""

import numpy as np

from daskhoals.kernels.jit import compile_kernel
from daskhoals.kernels.simd import disable_loop_unrolling

# 2**64 divided by the golden ratio, the usual constant of multiplicative hashing.
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
# The first 0 to 8 bytes of a little-endian word.
MASKS = np.array([(1 << 8 * size) - 1 for size in range(9)], np.uint64)
# The first hash table takes 16 KiB, so it fits in the L1 cache.
INITIAL_SLOT_COUNT = 1 << 12


def factorize_strings(offsets: np.ndarray, data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return int32 codes in order of first occurrence, and the first row of each code.

    String ``i`` is ``data[offsets[i]:offsets[i + 1]]``. ``offsets`` is int64, and ``data`` is
    uint8 with at least 8 bytes.
    """
    words: np.ndarray = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))
    offsets = offsets.view()
    words.flags.writeable = offsets.flags.writeable = False  # Avoids a second compiled signature.
    row_count = len(offsets) - 1
    codes, first_rows = np.empty(row_count, np.int32), np.empty(row_count, np.int64)
    keys = np.empty(2 * row_count, np.uint64)
    row = distinct_count = 0
    slot_count = INITIAL_SLOT_COUNT
    while row < row_count:
        slots = np.full(slot_count, -1, np.int32)
        row, distinct_count = _encode_rows(
            offsets, words, slots, keys, first_rows, codes, row, distinct_count
        )
        slot_count *= 4
    return codes, first_rows[:distinct_count]


@compile_kernel
def _load_word(words: np.ndarray, start: int, stop: int) -> np.uint64:
    """Load up to 8 bytes from ``start`` to ``stop``, without reading past the end of the data."""
    word_index = min(start, len(words) - 1)
    shift = np.uint64(8 * (start - word_index) & 63)
    return words[np.uint64(word_index)] >> shift & MASKS[np.uint64(max(min(stop - start, 8), 0))]


@compile_kernel
def _hash_key(head: np.uint64, tail: np.uint64, slot_count: int) -> np.int64:
    """Hash a two-word key to a slot. ``slot_count`` is a power of two."""
    mixed = head * HASH_MULTIPLIER
    mixed = (mixed ^ mixed >> np.uint64(32) ^ tail) * HASH_MULTIPLIER
    mixed = (mixed ^ mixed >> np.uint64(32)) * HASH_MULTIPLIER
    return np.int64(mixed >> np.uint64(24)) & (slot_count - 1)


@compile_kernel
def _encode_rows(
    offsets: np.ndarray,
    words: np.ndarray,
    slots: np.ndarray,
    keys: np.ndarray,
    first_rows: np.ndarray,
    codes: np.ndarray,
    row: int,
    distinct_count: int,
) -> tuple[int, int]:
    """Encode strings from ``row`` until the hash table ``slots`` is a quarter full.

    The key of a string is two words: its bytes and length if it has fewer than 16 bytes, and
    otherwise a digest of them. Returns the next row and the number of distinct strings.
    """
    disable_loop_unrolling()
    slot_mask = len(slots) - 1
    for existing_code in range(distinct_count):
        slot = _hash_key(keys[2 * existing_code], keys[2 * existing_code + 1], len(slots))
        while slots[slot] >= 0:
            slot = (slot + 1) & slot_mask
        slots[slot] = existing_code

    while row < len(codes) and 4 * distinct_count < len(slots):
        start, stop = offsets[np.uint64(row)], offsets[np.uint64(row + 1)]
        size = stop - start
        head = _load_word(words, start, stop)
        tail = _load_word(words, start + 8, stop)
        if size >= 16:
            for offset in range(start + 8, stop, 8):
                head *= HASH_MULTIPLIER
                head ^= head >> np.uint64(32) ^ _load_word(words, offset, stop)
            tail = np.uint64(size)
        tail |= np.uint64(min(size, 16)) << np.uint64(56)

        slot = _hash_key(head, tail, len(slots))
        code = np.int64(slots[np.uint64(slot)])
        while code >= 0:
            is_equal = (keys[np.uint64(2 * code)] == head) & (keys[np.uint64(2 * code + 1)] == tail)
            if is_equal and size >= 16:
                other_start = offsets[first_rows[code]]
                for offset in range(0, size, 8):
                    is_equal &= _load_word(words, start + offset, stop) == _load_word(
                        words, other_start + offset, other_start + size
                    )
            if is_equal:
                break
            slot = (slot + 1) & slot_mask
            code = np.int64(slots[np.uint64(slot)])
        if code < 0:
            code, slots[slot] = np.int64(distinct_count), distinct_count
            keys[2 * code], keys[2 * code + 1], first_rows[code] = head, tail, row
            distinct_count += 1
        codes[np.uint64(row)] = code
        row += 1
    return row, distinct_count
