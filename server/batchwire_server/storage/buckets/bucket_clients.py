"""Creates and caches the obstore client for each bucket or web server."""

import errno
import functools
import ipaddress
import os
import threading
import urllib.parse
from datetime import timedelta
from typing import Any

from batchwire_server.storage.buckets import bucket_credentials, deadlines
from batchwire_server.storage.buckets.bucket_settings import ENDPOINT_VARIABLES, Route

CONNECT_SECONDS = 5
_NO_LIMIT = timedelta(days=365)  # obstore's timeout for a whole transfer cannot be disabled.
_RETRIES = {
    "max_retries": 6,
    "retry_timeout": timedelta(seconds=4),
    "backoff": {
        "init_backoff": timedelta(milliseconds=25),
        "max_backoff": timedelta(seconds=1),
        "base": 2,
    },
}
_MAX_WEB_CLIENTS, _MAX_FILE_CLIENTS = 64, 16

# Many threads ask for a client at once, and they must all get the same pool of connections.
_lock = threading.Lock()


def bucket_client(scheme: str, name: str, route: Route) -> Any:
    """Return this process's client for a bucket. Raises OSError if the credentials are unusable."""
    with _lock:
        try:
            return _bucket_client(scheme, name, route)
        except ValueError as error:
            raise OSError(errno.EINVAL, str(error)) from None


def web_client(url: str) -> Any:
    """Return a client for the files below a URL.

    The client sends `url` exactly as it is written, and appends each key with minimal escaping.
    """
    with _lock:
        return _web_client(url)


def file_client(url: str) -> Any:
    """Return a client whose key "" is the file at a URL, which may have a query.

    The client retries nothing, so that the caller can find out why a request has failed.
    """
    with _lock:
        return _file_client(url)


def _stores() -> Any:
    # By default, obstore would start a thread for each CPU in every worker.
    os.environ.setdefault("TOKIO_WORKER_THREADS", "1")
    from obstore import store  # The import is late, as most servers never need it.

    return store


def _common(url: str) -> dict[str, Any]:
    options = {
        "connect_timeout": timedelta(seconds=CONNECT_SECONDS),
        "read_timeout": timedelta(seconds=deadlines.from_environment().silence),
        "timeout": _NO_LIMIT,
        "allow_http": url.lower().startswith("http://"),
    }
    return {"client_options": options, "retry_config": _RETRIES}


@functools.lru_cache(_MAX_WEB_CLIENTS)
def _web_client(url: str) -> Any:
    return _stores().HTTPStore(url, **_common(url))


@functools.lru_cache(_MAX_FILE_CLIENTS)
def _file_client(url: str) -> Any:
    once = {"retry_config": _RETRIES | {"max_retries": 0}}
    return _stores().HTTPStore(url, **_common(url) | once)


@functools.cache
def _bucket_client(scheme: str, name: str, route: Route) -> Any:
    _unset_empty_variables()
    stores, keys = _stores(), bucket_credentials.arguments(scheme, route)
    if scheme == "s3":
        kind, keys = stores.S3Store, keys | _for_s3(name, route)
    elif scheme == "gs":
        kind = stores.GCSStore
        keys["base_url"] = route.endpoint or "https://storage.googleapis.com"
    else:
        kind = stores.AzureStore
        keys |= {"account_name": route.account, "use_emulator": route.is_emulator}
        keys["endpoint"] = route.endpoint or f"https://{route.account}.blob.core.windows.net"
    try:
        return kind(name, **keys, **_common(route.endpoint))
    except Exception:
        raise bucket_credentials.malformed(scheme) from None


def _unset_empty_variables() -> None:
    """Remove the cloud providers' variables that are empty, as templates often leave them.

    obstore would take such a variable for an empty access key or endpoint.
    """
    for name, value in list(os.environ.items()):
        if not value and name.startswith(("AWS_", "GOOGLE_", "AZURE_", "AZURITE_")):
            del os.environ[name]


def s3_address(name: str, route: Route) -> tuple[str, bool]:
    """Return a bucket's endpoint, and whether its name is in the host name instead of the path."""
    endpoint = route.endpoint or f"https://s3.{route.region}.amazonaws.com"
    parts = urllib.parse.urlsplit(endpoint)
    if not route.is_virtual_hosted or _is_ip_address(parts.hostname or ""):
        return endpoint, False
    host = f"{name}.{parts.netloc.removeprefix(f'{name}.')}"
    return parts._replace(netloc=host).geturl(), True


def _is_ip_address(host: str) -> bool:
    try:
        return bool(ipaddress.ip_address(host))
    except ValueError:
        return False


def _for_s3(name: str, route: Route) -> dict[str, Any]:
    endpoint, is_virtual_hosted = s3_address(name, route)
    keys = {
        "region": route.region,
        "request_payer": route.requester_pays,
        "virtual_hosted_style_request": is_virtual_hosted,
    }
    # If no endpoint is set anywhere, obstore chooses it, because S3 Express needs a different one.
    if route.endpoint or any(map(os.environ.get, ENDPOINT_VARIABLES["s3"])):
        keys["aws_endpoint_url_s3"] = endpoint  # No variable overrides this particular option.
    return keys
