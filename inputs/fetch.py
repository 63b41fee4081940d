"""Fetches an image URL within the size and time limits."""

import threading
import time
from concurrent.futures import Future

import httpx

from vlm.core.errors import InputError, shorten, summary
from vlm.core.text import format_size


def fetch(url: str, max_bytes: int, timeout: float) -> bytes:
    # httpx times each read alone, so a server that trickles its headers, or a slow DNS, could outlast any deadline.
    result: Future[bytes] = Future()

    def download() -> None:
        try:
            result.set_result(_download(url, max_bytes, timeout))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=download, name="vlm-fetch", daemon=True).start()
    try:
        return result.result(timeout)
    except (TimeoutError, httpx.TimeoutException):
        reason = f"it took over {timeout:g} s (fetch_timeout)"
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        reason = summary(error)
    raise InputError(f"Cannot fetch {shorten(url)}: {reason}.")


def _download(url: str, max_bytes: int, timeout: float) -> bytes:
    deadline = time.monotonic() + timeout
    too_large = ValueError(f"it is over the limit of {format_size(max_bytes)} (max_image_size)")
    # Images are compressed already, and a compressed body could swell past the limit in one read.
    headers = {"User-Agent": "vlm", "Accept": "image/*,*/*;q=0.5", "Accept-Encoding": "identity"}
    with httpx.stream("GET", url, headers=headers, follow_redirects=True, timeout=timeout) as response:
        if not response.is_success:
            raise ValueError(f"the server answered {response.status_code} {response.reason_phrase}")
        if int(response.headers.get("content-length", 0)) > max_bytes:
            raise too_large
        body = bytearray()
        for chunk in response.iter_bytes():
            body += chunk
            if len(body) > max_bytes:
                raise too_large
            if time.monotonic() > deadline:
                raise TimeoutError
        return bytes(body)
