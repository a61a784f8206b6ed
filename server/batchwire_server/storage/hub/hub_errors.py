"""Turns the Hub's refusals into OSErrors with messages that are clear and safe to log.

The messages quote no response and no library's exception, as those can hold a signed URL or the
token.
"""

import errno
import re
from collections.abc import Mapping

from batchwire_server.storage.buckets.bucket_errors import Outage

_SET_TOKEN = "set HF_TOKEN, or run `hf auth login`"


class NoSuchRoute(OSError):
    """The error for a request that the endpoint does not know, as a mirror may not."""


class LinkRefused(OSError):
    """The error for a signed URL that is not accepted, normally because it has expired."""


def for_hub_status(shown: str, status: int, headers: Mapping[str, str], has_token: bool) -> OSError:
    """Return the error for a response of the Hub itself."""
    code = headers.get("x-error-code", "")
    answer = f"{status} {code}" if re.fullmatch("[A-Za-z]{1,60}", code) else str(status)
    if code == "GatedRepo":
        advice = "with the token's account" if has_token else f"and then {_SET_TOKEN}"
        cause = f"the dataset is gated. Ask for access on its page on the Hub, {advice}"
        return OSError(errno.EACCES, cause, shown)
    if code == "RevisionNotFound":
        cause = "the repository has no such branch, tag or commit. Write a / in its name as %2F"
        return OSError(errno.EINVAL, cause, shown)
    if code == "EntryNotFound":
        return OSError(errno.ENOENT, "there is no such file in the repository", shown)
    if headers.get("x-error-message", "").startswith("Invalid credentials") and has_token:
        cause = f"the Hub does not accept the token. To use another, {_SET_TOKEN}"
        return OSError(errno.EACCES, cause, shown)
    # The Hub gives the same answer for a private repository as for a missing one.
    if code == "RepoNotFound" or status == 401:
        advice = "and the token gives no access to it" if has_token else f"so {_SET_TOKEN}"
        cause = f"there is no such dataset on the Hub. Or else it is private, {advice}"
        return OSError(errno.EACCES, cause, shown)
    if status == 403:
        cause = f"the Hub denies access ({answer}). Check the token's permissions"
        return OSError(errno.EACCES, cause, shown)
    if status >= 500 or status == 408:
        return Outage(errno.EAGAIN, f"the Hub answers {answer}", shown)
    if status == 404:
        return NoSuchRoute(errno.EINVAL, f"the Hub answers {answer}. Check HF_ENDPOINT", shown)
    return OSError(errno.EINVAL, f"the Hub answers {answer}", shown)


def for_file_server_status(shown: str, status: int) -> OSError:
    """Return the error for a response of a server to which the Hub has redirected."""
    cause = f"the Hub's file server answers {status}"
    if status >= 500 or status == 408:
        return Outage(errno.EAGAIN, cause, shown)
    return LinkRefused(errno.EACCES, cause, shown)


def for_exception(shown: str, error: Exception) -> OSError:
    """Return the error for an exception of the HTTP library."""
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        cause = "the server's certificate is not trusted. Set SSL_CERT_FILE to its CA's file"
        return OSError(errno.EINVAL, cause, shown)
    if "Timeout" in type(error).__name__:
        return Outage(errno.EAGAIN, "the Hub did not answer in time", shown)
    return Outage(errno.EAGAIN, "the Hub cannot be reached, or broke off its answer", shown)
