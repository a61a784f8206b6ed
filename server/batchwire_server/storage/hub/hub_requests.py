"""Sends requests to the Hub, with the token and the HTTP session of `huggingface_hub`.

The library's higher functions are not used. They wait out a rate limit in one thread only, follow a
file's redirect on every read, and report details of the machine in their headers.
"""

import contextlib
import errno
import importlib
import time
import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from batchwire._shared.system.installation import install_advice
from batchwire_server.storage.buckets import bucket_storage, deadlines
from batchwire_server.storage.buckets.bucket_clients import CONNECT_SECONDS
from batchwire_server.storage.buckets.bucket_errors import Outage
from batchwire_server.storage.hub import hub_errors, rate_limits

Result = TypeVar("Result")

_MAX_REDIRECTS = 10
_PAUSES, _QUICK_SECONDS = (0.05, 0.2, 0.8), 4
"""A failed request is retried after each pause, until the retries have taken `_QUICK_SECONDS`."""


def _library(shown: str) -> Any:
    """Return `huggingface_hub`, or raise OSError if it may not be used."""
    try:
        constants = importlib.import_module("huggingface_hub.constants")
    except ImportError:
        cause = f"reading from the Hub needs huggingface_hub. {install_advice('hub')}"
        raise OSError(errno.ENOSYS, cause, shown) from None
    library = importlib.import_module("huggingface_hub")
    if library.__version__.startswith("0."):
        cause = f"reading from the Hub needs a later huggingface_hub. {install_advice('hub')}"
        raise OSError(errno.ENOSYS, cause, shown)
    if constants.HF_HUB_OFFLINE:
        cause = (
            "HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE forbids requests to the Hub. Unset it, or "
            "serve a downloaded copy by its path"
        )
        raise OSError(errno.ENETDOWN, cause, shown)
    return library


def _token(library: Any, shown: str) -> str:
    """Return the user's token, or "". It is looked up each time, and so is never stored."""
    if library.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN:
        return ""
    try:
        token: str = library.get_token() or ""
    except Exception as error:
        cause = f"the token for the Hub cannot be loaded ({type(error).__name__})"
        raise OSError(errno.EACCES, cause, shown) from None
    if not (token.isascii() and token.isprintable()):
        raise OSError(errno.EACCES, "the token for the Hub has invalid characters", shown)
    return token


@dataclass(frozen=True)
class Requests:
    """Sends the requests for one path. Every failure is an OSError that names the path."""

    endpoint: str
    shown: str

    def is_on_hub(self, url: str) -> bool:
        """Return whether a URL has the Hub's own scheme, host and port, and so gets the token."""
        return urllib.parse.urlsplit(url)[:2] == urllib.parse.urlsplit(self.endpoint)[:2]

    def limit_for(self, url: str) -> rate_limits.RateLimit:
        """Return the rate limit that a request for this URL counts against."""
        kind = "resolve" if self.is_on_hub(url) else "files"
        is_api = url.startswith(f"{self.endpoint}/api/datasets/")
        return rate_limits.limit_of(self.endpoint, "api" if is_api else kind)

    def retried(
        self, attempt: Callable[[], Result], received: Callable[[], int] = lambda: 0
    ) -> Result:
        """Call `attempt` again at once after a brief fault, and during an outage as for buckets."""

        def quickly() -> Result:
            began = time.monotonic()
            for pause in _PAUSES:
                try:
                    return attempt()
                except Outage as error:
                    is_slow = time.monotonic() - began > _QUICK_SECONDS
                    if is_slow or isinstance(error, rate_limits.RateLimited):
                        raise
                time.sleep(pause)
            return attempt()

        return bucket_storage.retried(("hf", self.endpoint), quickly, received)

    def call(self, url: str) -> tuple[bytes, str]:
        """Call the Hub's API. Return its answer, and the URL of the next page or ""."""

        def attempt() -> tuple[bytes, str]:
            with self.get(url, {"accept-encoding": "gzip"}) as response:
                return response.read(), response.links.get("next", {}).get("url", "")

        content, following = self.retried(attempt)
        # A mirror may pass on the link to the Hub that it copies. The query holds the cursor.
        if following and not self.is_on_hub(following):
            following = f"{url.partition('?')[0]}?{urllib.parse.urlsplit(following).query}"
        return content, following

    def json(self, url: str, shape: type[Result]) -> tuple[Result, str]:
        """Like `call`, but parse the answer."""
        content, following = self.call(url)
        try:
            return msgspec.json.decode(content, type=shape), following
        except msgspec.DecodeError:
            cause = f"the answer from {self.endpoint} is not one that the Hub would give"
            raise OSError(errno.EINVAL, cause, self.shown) from None

    @contextlib.contextmanager
    def get(
        self, url: str, headers: Mapping[str, str] = {}, stays_on_hub: bool = False
    ) -> Iterator[Any]:
        """Yield the successful response to a GET request, before its body has been read.

        Redirects are followed, and rate limits are waited for. With `stays_on_hub`, a redirect to
        another server is yielded instead.
        """
        began, redirects = time.monotonic(), 0
        while redirects <= _MAX_REDIRECTS:
            limit = self.limit_for(url)
            limit.wait(self.shown, began)
            with self._sent(url, headers) as response:
                bucket_storage.on_arrival()
                target = self.target_of(response)
                if response.is_success:
                    yield response
                    return
                response.read()  # Only then can the connection be used again.
                if response.status_code == 429:
                    limit.hold(rate_limits.stated_seconds(response.headers), self.shown)
                elif not target:
                    raise self._refusal(url, response)
                elif stays_on_hub and not self.is_on_hub(target):
                    yield response
                    return
                else:
                    url, redirects = target, redirects + 1
        raise OSError(errno.EINVAL, "the Hub redirects in a circle", self.shown)

    def target_of(self, response: Any) -> str:
        """Return the URL to which a response redirects, or "" if it does not."""
        if not response.has_redirect_location:
            return ""
        target: str = urllib.parse.urljoin(str(response.url), response.headers["location"])
        if self.endpoint.startswith("https:") and not target.startswith("https:"):
            raise OSError(errno.EINVAL, "the Hub redirects to plain http://", self.shown)
        return target

    def _refusal(self, url: str, response: Any) -> OSError:
        status, has_token = response.status_code, "authorization" in response.request.headers
        if self.is_on_hub(url):
            return hub_errors.for_hub_status(self.shown, status, response.headers, has_token)
        return hub_errors.for_file_server_status(self.shown, status)

    @contextlib.contextmanager
    def _sent(self, url: str, headers: Mapping[str, str]) -> Iterator[Any]:
        library, silence = _library(self.shown), deadlines.from_environment().silence
        headers = {"user-agent": "batchwire", "accept-encoding": "identity", **headers}
        if self.is_on_hub(url) and (token := _token(library, self.shown)):
            headers["authorization"] = f"Bearer {token}"
        timeout = CONNECT_SECONDS, silence, silence, silence
        try:
            with library.get_session().stream(
                "GET", url, headers=headers, timeout=timeout, follow_redirects=False
            ) as response:
                yield response
        except Exception as error:
            # Which HTTP library raises here depends on the version of `huggingface_hub`.
            if not type(error).__module__.startswith("httpx"):
                raise
            raise hub_errors.for_exception(self.shown, error) from None
