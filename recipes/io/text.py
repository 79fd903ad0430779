"""The one place where a file's bytes become text."""

import webencodings


def text_of(content: bytes) -> str:
    """A user's text file: UTF-8, or what its byte-order mark says."""
    return webencodings.decode(content, "utf-8", errors="replace")[0]
