"""Keep passwords, signatures and `storage_options` out of whatever is shown or stored."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

_USER = re.compile(r"(?<=://)[^/]*@")
_URL = re.compile(r"\b[a-z][a-z0-9+.-]*://[^\s'\"]+")
# Parameters that sign a URL rather than say what it names. They change whenever it is signed anew.
_SIGNING = re.compile(r"x-(goog|amz)-.*|.*(token|signature|accessid|key-?(pair-)?id)|expires|policy|sig|s[eprtv]|sk\w+")
_IN_CONNECTION_STRING = re.compile(r"(?:AccountKey|sig)=([^;&]+)")  # As Azure writes keys and signatures.
_HARMLESS = {"project", "endpoint_url", "access", "anon", "cloud", "cache", "google_default"}


def public(url: str) -> str:
    """A URL without its login and query. What in the query may tell files apart is kept as a digest."""
    if "://" not in url or ("@" not in url and "?" not in url):
        return url
    return "::".join(_public_link(link) for link in re.split(r"::(?=[a-z][a-z0-9]*://)", url))


def _public_link(url: str) -> str:
    if url.startswith("gs://"):
        return url
    is_web = url.startswith(("http://", "https://"))
    url, _, query = url.partition("?") if is_web or "=" in url.partition("?")[2] else (url, "", "")
    # Without a colon, what stands before the `@` is a token on the web, and elsewhere a user or a container.
    url = _USER.sub(lambda found: "" if is_web or ":" in found[0] else found[0], url)
    naming = sorted(pair for pair in query.split("&") if pair and not _SIGNING.fullmatch(pair.split("=")[0].lower()))
    return f"{url}#{hashlib.sha256('&'.join(naming).encode()).hexdigest()[:12]}" if naming else url


def scrub(text: str, url: str, options: Mapping[str, Any]) -> str:
    """Another library's message, without anything from the options or the secret parts of `url`."""
    text = _URL.sub(lambda found: public(found[0]), text)
    logins = [login.removesuffix("@").split(":", 1)[-1] for login in _USER.findall(url)]
    values = [pair.split("=", 1)[-1] for pair in url.partition("?")[2].split("&")]
    for secret in sorted([*logins, *values, *_strings(options)], key=len, reverse=True):
        if len(secret) >= 4:
            for form in (secret, unquote(secret), repr(secret)[1:-1]):
                text = text.replace(form, "…")
    return text


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        if value not in _HARMLESS:
            yield value
            yield from _IN_CONNECTION_STRING.findall(value)
    elif isinstance(value, bytes):
        yield value.decode(errors="replace")
    elif isinstance(value, Mapping):
        for key, item in value.items():
            if key not in _HARMLESS:
                yield from _strings(item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _strings(item)
