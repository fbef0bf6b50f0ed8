"""Splitting free text into words, in any script."""

import re
import unicodedata
from functools import cache
from itertools import pairwise

# Chinese and Japanese have no spaces, and each character is a token.
IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"
# Thai, Lao, Burmese and Khmer have no spaces either, but one letter says nothing about the topic.
UNSPACED_LETTERS = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"
# Soft hyphens, joiners, variation selectors and the dot of a lowercased Turkish I alter no word.
IGNORED_CHARACTERS = re.compile("[\u00ad\u200c\u200d\ufe00-\ufe0f\u0307\u2122]")
ASCII_WORD = re.compile(r"\w\w+")


def split_words(text: str) -> list[str]:
    """Return the lowercase words of `text`. A digit or a letter that has case is no word alone."""
    if text.isascii():
        return ASCII_WORD.findall(text.lower())
    text = unicodedata.normalize("NFKC", IGNORED_CHARACTERS.sub("", text.lower())).lower()
    token_pattern, letter_pattern = _compile_patterns()
    words: list[str] = []
    for unspaced, word in token_pattern.findall(text):
        if unspaced:
            letters = letter_pattern.findall(unspaced)
            words += list(map("".join, pairwise(letters))) or letters
        elif len(word) > 1 or unicodedata.category(word) in ("Lo", "Lm"):
            words.append(word)
    return words


@cache
def _compile_patterns() -> tuple[re.Pattern, re.Pattern]:
    """Return the patterns of a token, and of a letter with its combining marks.

    Python's ``\\w`` lacks the combining marks, which are the vowels of Indic scripts.
    """
    characters = map(chr, range(2**16))
    marks = "".join(char for char in characters if unicodedata.category(char).startswith("M"))
    marks += "\U00010000-\U0001efff"  # The supplementary scripts, as one range that matches fast.
    letter = rf"[^\W{IDEOGRAPHS}{UNSPACED_LETTERS}]"
    return (
        re.compile(rf"([{UNSPACED_LETTERS}]+)|([{IDEOGRAPHS}]|{letter}(?:{letter}+|[{marks}])*)"),
        re.compile(f".[{marks}]*"),
    )
