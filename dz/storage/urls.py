"""fsspec's chained URLs, in which `zip://day1.csv::gs://bucket/all.zip` names a member of an archive."""


def split_archive(url: str) -> tuple[str, str]:
    """The URL of a member, and the `::` and URL of its archive. The second is empty for any other file.

    A cache in front, as in `simplecache::gs://bucket/name`, is no archive.
    """
    protocol, separator, rest = url.partition("://")
    if url.startswith("/") or protocol in ("gs", "http", "https"):
        return url, ""
    member, chain, archive = rest.partition("::")
    return protocol + separator + member, chain + archive


def join(folder: str, name: str) -> str:
    """The URL of `name` below `folder`. The folder's archive or query stays at the end."""
    path, suffix = split_archive(folder)
    if folder.startswith(("http://", "https://")):
        path, question_mark, query = folder.partition("?")
        suffix = question_mark + query
    if not path.endswith("://"):
        path = path.rstrip("/") + "/"
    return path + name + suffix
