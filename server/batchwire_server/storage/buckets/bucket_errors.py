"""Translates obstore's exceptions into OSErrors with messages that are clear and safe to log.

obstore's messages quote whole URLs and responses, which can contain a secret key or a signature. So
our messages take over only the HTTP status and the provider's error code.
"""

import contextlib
import errno
import re
from collections.abc import Iterator

from batchwire_server.storage.base import FileChanged
from batchwire_server.storage.buckets import deadlines

_STATUS = re.compile(r"status code: (\d{3})")
_CODE = re.compile(r"<Code>([A-Za-z.]{1,60})</Code>")
_REGION = re.compile(r"<Region>([a-z0-9-]{1,40})</Region>")
_KEY = re.compile(r'Path "([^"]{1,200})"')
_TRANSIENT_STATUSES = (408, 429)
_TRANSIENT_CODES = ("RequestTimeout", "SlowDown", "ExpiredToken", "TokenRefreshRequired")
_SET_REGION = "Set storage.region, or AWS_REGION"
_MEANINGS = {
    "NoSuchBucket": "there is no such bucket",
    "ContainerNotFound": "there is no such container",
    "InvalidAccessKeyId": "the access key is not known to the store",
    "SignatureDoesNotMatch": "the secret key is wrong",
    "AuthenticationFailed": "the key or token is wrong",
    "RequestTimeTooSkewed": "this machine's clock is wrong",
    "UserProjectMissing": "Google's requester-pays buckets are not supported",
    "InvalidObjectState": "the object is archived, and must be restored first",
}
# Without an HTTP status, only the text of obstore's message shows the cause. Retries fix none of
# these failures.
_PERMANENT_FAILURES = {
    "incorrectly configured region": f"the bucket is in another region. {_SET_REGION}",
    "certificate": "the server's certificate is not trusted. Set SSL_CERT_FILE to its CA's file",
    "range request not supported": "the server does not answer requests for byte ranges",
    "non-partial response": "the server does not answer requests for byte ranges",
    "content-length header missing": "the server does not report the file's size",
    "invalid list response": "the endpoint's answer is not a listing. Is it an object store?",
    "badscheme": "it redirects to plain http://",
}
_IRREGULAR_KEYS = {
    "empty path segment": "a key there has two slashes in a row",
    "illegal character": "a key there holds a control character, or has . or .. as a part",
}
_CREDENTIAL_HOSTS = ("169.254.169.254", "metadata.google.internal")


class Outage(OSError):
    """The error for a store that is down, slow or throttling. The same request may work later."""

    @property
    def patience(self) -> float:
        """For how many seconds the request is worth retrying."""
        return deadlines.from_environment().outage


class IrregularKey(OSError):
    """The error for a listing that contains an object key which obstore rejects, such as `a//b`."""


@contextlib.contextmanager
def translated(shown: str) -> Iterator[None]:
    """Turn any exception from obstore into an OSError about the path `shown`."""
    try:
        yield
    except OSError as error:
        if error.errno:  # This error is already one of ours.
            raise
        raise _translation(shown, str(error)) from None
    except Exception as error:
        raise _translation(shown, str(error)) from None


def _translation(shown: str, text: str) -> OSError:
    if any(f"//{host}/" in text for host in _CREDENTIAL_HOSTS):
        cause = (
            "no credentials were found, and the cloud's metadata service gave none. For a public "
            "bucket, set storage.anonymous = true"
        )
        return Outage(errno.EAGAIN, cause, shown)
    if status := _STATUS.search(text):
        code, region = _CODE.search(text), _REGION.search(text)
        return for_status(
            shown, int(status[1]), code[1] if code else "", region[1] if region else ""
        )
    # The object key is removed first, because it could contain any of the phrases searched for.
    words = text.replace(shown.split("/", 3)[-1], "").lower()
    for sign, cause in _IRREGULAR_KEYS.items():
        if sign in words:
            named = f" ({key[1]!r})" if (key := _KEY.search(text)) else ""
            cause += f"{named}, so the folder cannot be listed. Rename or remove that object"
            return IrregularKey(errno.EINVAL, cause, shown)
    for sign, cause in _PERMANENT_FAILURES.items():
        if sign in words:
            return OSError(errno.EINVAL, cause, shown)
    if any(sign in words for sign in ("timed out", "timedout", "timeout\n")):
        return Outage(errno.EAGAIN, "the store did not answer in time", shown)
    return Outage(errno.EAGAIN, "the store cannot be reached, or broke off its answer", shown)


def for_status(shown: str, status: int, code: str, region: str = "") -> OSError:
    """Return the error for an HTTP status and the provider's error code, which may be empty."""
    answer = f"{status} {code}".strip()
    if status in (412, 416):
        return FileChanged(shown)
    if status >= 500 or status in _TRANSIENT_STATUSES or code in _TRANSIENT_CODES:
        return Outage(errno.EAGAIN, f"the store answers {answer}", shown)
    if status == 301 or code in ("AuthorizationHeaderMalformed", "InvalidRegion"):
        region = f"the region {region}" if region else "another region"
        return OSError(errno.EINVAL, f"the bucket is in {region} ({answer}). {_SET_REGION}", shown)
    if code in _MEANINGS:
        return OSError(errno.EINVAL, f"{_MEANINGS[code]} ({answer})", shown)
    if status == 404:
        return OSError(errno.ENOENT, "there is no such object", shown)
    if status in (401, 403):
        cause = f"access is denied ({answer}). Check the credentials"
        if shown.startswith("s3://"):
            cause += ". If the bucket charges its readers, set storage.requester_pays = true"
        return OSError(errno.EACCES, cause, shown)
    return OSError(errno.EINVAL, f"the store answers {answer}", shown)
