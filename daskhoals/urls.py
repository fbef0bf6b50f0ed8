"""URLs: their file system, their compression codec, and their text without credentials."""

import os
import re
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote

import fsspec
from fsspec.utils import infer_compression

from daskhoals.errors import InputError

type PathOrUrl = str | os.PathLike[str]
type StorageOptions = Mapping[str, Any] | None

# fsspec chains URLs with "::", as in zip://*.csv::s3://bucket/logs.zip. IPv6 hosts contain it too.
CHAIN_SEPARATOR = re.compile(r"::(?=[\w+.-]+(?:://|::))")
URL_IN_TEXT = re.compile(r"[\w+.-]+://\S*[^\s'\">),.:;]")
# A user and a password, which can contain an unescaped "/" or "@". "host:8080/" is no such pair.
USER_AND_PASSWORD = re.compile(r"[^/:@\[]*:(?!\d*(?:[/?#][^@]*)?$|\d+/)([^?]*|.*)@")
# Over HTTP, a user alone can be a token. Elsewhere it is a name, as in abfs://container@account.
HTTP_USER = re.compile(r"([^/?#]*)@")
HTTP_QUERY = re.compile(r"[?#].*", re.DOTALL)
# Outside HTTP, a "?" without a following "name=" is a wildcard.
NAMED_QUERY = re.compile(r"\?[\w-]+=.*", re.DOTALL)
# Shorter query values, such as "host" or "3600", are no secrets and occur in ordinary messages.
MIN_QUERY_SECRET_LENGTH = 8


def open_file_system(
    url: PathOrUrl, storage_options: StorageOptions = None
) -> tuple[fsspec.AbstractFileSystem, str]:
    """Return the file system of a path or a URL, and the path on it.

    The file system caches no listings or file sizes, also after it is pickled to a worker. Over
    HTTP, the path is the whole URL, so pass it through `redact_url` for display.
    """
    url, options = os.fspath(url), dict(storage_options or {})
    with redact_errors(url):
        try:
            for protocol in re.findall(r"(?:^|::)([\w+.-]+)://", url):
                if _has_listing_cache(protocol):
                    options[protocol] = {**options.get(protocol, {}), "use_listings_cache": False}
            return fsspec.url_to_fs(url, **options)
        except MemoryError:
            raise
        except Exception as error:  # Each file system raises its own types when it connects.
            raise InputError(
                f"Cannot open {redact_url(url)!r}: {error}. Check the URL and storage_options=, "
                f"and install the fsspec package for the protocol {url.partition('://')[0]!r}."
            ) from error


def _has_listing_cache(protocol: str) -> bool:
    """Return whether the file system caches listings. Some others reject the cache's options."""
    system_class = fsspec.get_filesystem_class(protocol)
    return system_class.invalidate_cache is not fsspec.AbstractFileSystem.invalidate_cache


def infer_codec(path: PathOrUrl) -> str | None:
    """Return the name of the fsspec codec for the extension of `path`, ignoring a URL's query."""
    return infer_compression(redact_url(CHAIN_SEPARATOR.split(os.fspath(path))[0]))


def redact_url(url: PathOrUrl) -> str:
    """Return `url` without the user, password and query of each URL in its chain."""
    return "::".join(_split_secrets(link)[0] for link in CHAIN_SEPARATOR.split(os.fspath(url)))


def redact_text(text: str, *urls: PathOrUrl) -> str:
    """Return `text` without the credentials of any URL in it, and without those of `urls`."""
    secrets: set[str] = set()
    for url in urls:
        for link in CHAIN_SEPARATOR.split(os.fspath(url)):
            public_link, link_secrets = _split_secrets(link)
            text = text.replace(link, public_link)
            secrets.update(link_secrets, map(unquote, link_secrets))
    text = URL_IN_TEXT.sub(lambda match: redact_url(match[0]), text)
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
    return text


@contextmanager
def redact_errors(*urls: PathOrUrl) -> Iterator[None]:
    """Replace an exception whose message or causes show credentials by one that shows none.

    The replacement has no cause. An ``InputError`` stays one, and any other becomes an ``OSError``.
    """
    try:
        yield
    except Exception as error:
        if all(redact_text(text, *urls) == text for text in _format_exception_chain(error)):
            raise
        message = redact_text(str(error), *urls)
        if isinstance(error, InputError):
            raise InputError(message) from None
        base = next(base for base in type(error).__mro__ if base.__module__ == "builtins")
        raise (base if issubclass(base, OSError) else OSError)(message) from None


def _format_exception_chain(error: BaseException | None) -> Iterator[str]:
    """Yield the text and the ``repr`` of each exception that a traceback of `error` shows."""
    while error is not None:
        yield "".join(traceback.format_exception_only(error, show_group=True)) + repr(error)
        error = error.__cause__ if error.__suppress_context__ else error.__context__


def _split_secrets(link: str) -> tuple[str, list[str]]:
    """Return one URL of a chain without its credentials, and the secret strings among them."""
    protocol, separator, address = link.partition("://")
    is_http, secrets = protocol.lower() in ("http", "https"), []
    if not separator or protocol in ("file", "local"):
        return link, []
    if match := USER_AND_PASSWORD.match(address) or (is_http and HTTP_USER.match(address)):
        # A parser that stops at an unescaped delimiter reports only a part of the password.
        secrets += [match[1], *re.split(r"[/?#@]", match[1])]
        address = address[match.end() :]
    if match := (HTTP_QUERY if is_http else NAMED_QUERY).search(address):
        values = [field.split("=", 1)[-1] for field in re.split(r"[?#&]", match[0])]
        secrets += [value for value in values if len(value) >= MIN_QUERY_SECRET_LENGTH]
        address = address[: match.start()]
    return f"{protocol}://{address}", secrets
