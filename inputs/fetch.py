"""Fetches an image URL within the size and time limits."""

import threading
import time
from concurrent.futures import Future
from contextlib import suppress

import httpx

from vlm.core.errors import InputError, shorten, summary
from vlm.core.text import format_size
from vlm.inputs.access import Access


class _Guarded(httpx.HTTPTransport):
    """Sees every hop of a redirect, and connects to the very address that it checked."""

    def __init__(self, access: Access) -> None:
        super().__init__()
        self._access = access

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        host = request.url.raw_host.decode("ascii")
        *others, last = self._access.addresses(host)
        for address in others:
            with suppress(httpx.ConnectError):
                return self._send(request, host, address)
        return self._send(request, host, last)

    def _send(self, request: httpx.Request, host: str, address: str) -> httpx.Response:
        extensions = {**request.extensions, "sni_hostname": host}
        pinned = httpx.Request(
            "GET", request.url.copy_with(host=address), headers=request.headers, extensions=extensions
        )
        return super().handle_request(pinned)


def fetch(url: str, max_bytes: int, setting: str, timeout: float, access: Access | None) -> bytes:
    # httpx times each read alone, so a server that trickles its headers, or a slow DNS, could outlast any deadline.
    result: Future[bytes] = Future()

    def download() -> None:
        try:
            result.set_result(_download(url, max_bytes, setting, timeout, access))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=download, name="vlm-fetch", daemon=True).start()
    try:
        return result.result(timeout)
    except (TimeoutError, httpx.TimeoutException):
        reason = f"it took over {timeout:g} s (fetch_timeout)"
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, OSError, OverflowError) as error:
        reason = summary(error)
    raise InputError(f"Cannot fetch {shorten(url)}: {reason}.")


def _download(url: str, max_bytes: int, setting: str, timeout: float, access: Access | None) -> bytes:
    deadline = time.monotonic() + timeout
    too_large = ValueError(f"it is over the limit of {format_size(max_bytes)} ({setting})")
    # Images are compressed already, and a compressed body could swell past the limit in one read.
    headers = {"User-Agent": "vlm", "Accept": "image/*,*/*;q=0.5", "Accept-Encoding": "identity"}
    # A transport of our own also turns off proxies, which would connect where we cannot see.
    client = httpx.Client(transport=_Guarded(access) if access else None, follow_redirects=True, timeout=timeout)
    with client, client.stream("GET", url, headers=headers) as response:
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
