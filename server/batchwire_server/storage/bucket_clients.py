"""obstore's client for a bucket, with the credentials from each provider's usual places."""

import errno
import functools
import os
import threading
import urllib.parse
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any

_ENDPOINT_VARIABLES = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "gs": ("GOOGLE_BASE_URL",),
    "az": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
}
_ANONYMOUS_VARIABLES = {
    "s3": "AWS_SKIP_SIGNATURE",
    "gs": "GOOGLE_SKIP_SIGNATURE",
    "az": "AZURE_SKIP_SIGNATURE",
}
# With none of these, obstore asks the cloud's metadata service.
_CREDENTIAL_VARIABLES = {
    "s3": (
        "AWS_ACCESS_KEY_ID",
        "AWS_WEB_IDENTITY_TOKEN_FILE",
        "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
        "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    ),
    "gs": (
        "GOOGLE_APPLICATION_CREDENTIALS",
        "GOOGLE_SERVICE_ACCOUNT",
        "GOOGLE_SERVICE_ACCOUNT_KEY",
        "GOOGLE_BEARER_TOKEN",
    ),
    "az": (
        "AZURE_STORAGE_ACCOUNT_KEY",
        "AZURE_STORAGE_ACCESS_KEY",
        "AZURE_STORAGE_SAS_KEY",
        "AZURE_STORAGE_SAS_TOKEN",
        "AZURE_STORAGE_TOKEN",
        "AZURE_CLIENT_ID",
        "AZURE_USE_AZURE_CLI",
    ),
}
# Short, since a worker must not be taken for hung. Longer outages are waited out above this.
_TIME_LIMITS = {"connect_timeout": timedelta(seconds=5), "timeout": timedelta(seconds=20)}
_RETRIES = {
    "max_retries": 6,
    "retry_timeout": timedelta(seconds=4),
    "backoff": {
        "init_backoff": timedelta(milliseconds=25),
        "max_backoff": timedelta(seconds=1),
        "base": 2,
    },
}

_lock = threading.Lock()


@dataclass(frozen=True)
class Access:
    """A dataset's key `storage`."""

    endpoint: str = ""
    region: str = ""
    anonymous: bool = False

    def __post_init__(self) -> None:
        if self.endpoint:
            _check_endpoint("endpoint", self.endpoint)

    def endpoint_for(self, scheme: str) -> str:
        if not self.endpoint:
            for variable in _ENDPOINT_VARIABLES.get(scheme, ()):
                if endpoint := os.environ.get(variable):
                    _check_endpoint(variable, endpoint)
                    return endpoint.rstrip("/")
        return self.endpoint.rstrip("/")

    def server(self, scheme: str) -> str:
        """What tells two buckets of one name apart."""
        account = os.environ.get("AZURE_STORAGE_ACCOUNT_NAME", "") if scheme == "az" else ""
        return self.endpoint_for(scheme) or account


def _check_endpoint(name: str, endpoint: str) -> None:
    """It is not quoted, as it may hold a password."""
    parts = urllib.parse.urlsplit(endpoint)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError(f"{name} must start with https:// or http://, and name a host")
    if "@" in endpoint or parts.query:
        raise ValueError(f"{name} may hold no password and no query")


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes", "on")


def client_for(scheme: str, name: str, access: Access) -> Any:
    with _lock:  # many threads begin at once, and must share one pool of connections
        return _client(scheme, name, access)


@functools.cache
def _client(scheme: str, name: str, access: Access) -> Any:
    os.environ.setdefault("TOKIO_WORKER_THREADS", "1")  # else each worker has one for each CPU
    from obstore import store  # here, as most servers never need it

    endpoint = access.endpoint_for(scheme)
    allow_http = scheme == "http" or endpoint.startswith("http://")
    common: dict[str, Any] = {
        "client_options": {**_TIME_LIMITS, "allow_http": allow_http},
        "retry_config": _RETRIES,
    }
    if scheme in ("http", "https"):
        return store.HTTPStore(f"{scheme}://{name}", **common)
    keys = _credentials(scheme, access, endpoint)
    if endpoint:
        keys["base_url" if scheme == "gs" else "endpoint"] = endpoint
    if scheme == "s3" and access.region:
        keys["region"] = access.region
    if scheme == "az" and not os.environ.get("AZURE_STORAGE_ACCOUNT_NAME"):
        raise OSError(errno.EINVAL, "set AZURE_STORAGE_ACCOUNT_NAME to the container's account")
    kind: Any = {"s3": store.S3Store, "gs": store.GCSStore, "az": store.AzureStore}[scheme]
    try:
        return kind(name, **keys, **common)
    except Exception:  # its text can quote a key
        variables = ", ".join(filter(os.environ.get, _CREDENTIAL_VARIABLES[scheme]))
        cause = f"the credentials are incomplete or malformed. Check {variables or 'them'}"
        raise OSError(errno.EINVAL, cause) from None


def _credentials(scheme: str, access: Access, endpoint: str) -> dict[str, Any]:
    """The client's arguments, beyond what it finds in the environment by itself."""
    if access.anonymous or _is_set(_ANONYMOUS_VARIABLES[scheme]):
        return {"skip_signature": True}
    if any(map(os.environ.get, _CREDENTIAL_VARIABLES[scheme])):
        return {}
    # A role of this machine means nothing to another provider, and must not be sent there.
    may_use_role = not endpoint and not (scheme == "s3" and _is_set("AWS_EC2_METADATA_DISABLED"))
    if scheme == "s3" and _has_aws_files() and (keys := _from_aws_profile(may_use_role)):
        return keys
    if not may_use_role:
        raise OSError(
            errno.EINVAL,
            f"no credentials were found. Set {_CREDENTIAL_VARIABLES[scheme][0]} and the like, or "
            "for a public bucket storage.anonymous = true",
        )
    return {}


def _has_aws_files() -> bool:
    paths = (
        os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
        os.environ.get("AWS_CONFIG_FILE", "~/.aws/config"),
    )
    return any(os.path.isfile(Path(path).expanduser()) for path in paths)


def _from_aws_profile(may_use_role: bool) -> dict[str, Any]:
    """obstore does not read ~/.aws, with its profiles, roles and single sign-on."""
    try:
        import botocore.session
    except ImportError:
        raise OSError(
            errno.EINVAL, "to read ~/.aws, install batchwire's extra aws, which is botocore"
        ) from None
    try:
        session = botocore.session.Session()
        if not may_use_role:
            session.get_component("credential_provider").remove("iam-role")
        credentials, region = session.get_credentials(), session.get_config_variable("region")
    except botocore.exceptions.BotoCoreError as error:
        cause = f"the profile in ~/.aws cannot be used ({type(error).__name__}). Check AWS_PROFILE"
        raise OSError(errno.EINVAL, cause) from None
    if not credentials:
        return {}

    def provide() -> dict[str, Any]:
        now = credentials.get_frozen_credentials()  # renewed when 15 minutes are left
        return {
            "access_key_id": now.access_key,
            "secret_access_key": now.secret_key,
            "token": now.token,
            "expires_at": datetime.now(timezone.utc) + timedelta(minutes=10),
        }

    keys: dict[str, Any] = {"credential_provider": provide}
    if region and not os.environ.get("AWS_REGION"):
        keys["region"] = region
    return keys
