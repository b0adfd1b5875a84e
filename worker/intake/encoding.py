"""Text as editors and shells save it."""

import codecs


def decode_saved(raw: bytes) -> str:
    """UTF-8, or UTF-16 if a byte order mark says so. Drops the mark; raises UnicodeDecodeError."""
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return raw.decode("utf-16" if utf16 else "utf-8-sig")
