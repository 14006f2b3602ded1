"""Takes the URLs for alerts out of messages. A script may print one, or raise an error with it."""

from collections.abc import Mapping


class UrlMasks:
    def __init__(self, labels: Mapping[str, str]) -> None:
        """`labels` has, by URL, the part that may be shown."""
        urls = sorted((url for url in labels if "://" in url), key=len, reverse=True)
        self._masks = {url.encode(): _mask(url.encode(), labels[url].encode()) for url in urls}

    def apply(self, frame: bytes) -> bytes:
        if self._masks and b"://" in frame:
            for url, mask in self._masks.items():
                frame = frame.replace(url, mask)
        return frame


def _mask(url: bytes, label: bytes) -> bytes:
    """It is as long as its URL, so that the message stays well formed."""
    return label[: len(url)].ljust(len(url), b".")
