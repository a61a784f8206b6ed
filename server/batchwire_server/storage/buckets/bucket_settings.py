"""Decides which store a bucket is in, and how requests address it.

The settings come from a dataset's configuration key `storage`, from environment variables and from
the AWS profile. obstore reads the environment too, but with its own precedence. So each setting is
decided here, once for a dataset, and is then passed to obstore explicitly in every process.
"""

import os
import re
import urllib.parse
from dataclasses import dataclass

from batchwire_server.storage.buckets import aws_profiles, google_credentials

ENDPOINT_VARIABLES = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "gs": ("GOOGLE_BASE_URL",),
    "az": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
}
_ANONYMOUS_VARIABLES = {
    "s3": "AWS_SKIP_SIGNATURE",
    "gs": "GOOGLE_SKIP_SIGNATURE",
    "az": "AZURE_SKIP_SIGNATURE",
}
_PROVIDERS_HOSTS = {
    "s3": r"(.+\.)?s3([.-].+)?\.amazonaws\.com(\.cn)?",
    "gs": r".+\.googleapis\.com",
    "az": r".+\.(core\.(windows\.net|usgovcloudapi\.net|chinacloudapi\.cn)|fabric\.microsoft\.com)",
}
_YES, _NO = ("true", "1", "yes", "y", "on"), ("false", "0", "no", "n", "off")


@dataclass(frozen=True)
class Route:
    """The resolved settings for the buckets of one URL scheme. They contain no credentials."""

    endpoint: str = ""
    """The store's URL, or empty for the provider's usual address."""
    is_anonymous: bool = False
    may_use_role: bool = False
    """Whether the machine's own cloud identity may be requested and sent to this store."""
    region: str = ""
    requester_pays: bool = False
    is_virtual_hosted: bool = False
    """Whether the bucket's name goes into the host name instead of the path."""
    account: str = ""
    """The Azure storage account."""
    is_emulator: bool = False

    @property
    def server(self) -> str:
        """The endpoint or account, which distinguishes two buckets that have the same name."""
        return self.endpoint or self.account


@dataclass(frozen=True)
class Access:
    """A dataset's configuration key `storage`. Omitted settings come from the environment."""

    endpoint: str = ""
    region: str = ""
    anonymous: bool | None = None
    requester_pays: bool | None = None

    def __post_init__(self) -> None:
        if self.endpoint:
            _checked("endpoint", self.endpoint)
        if self.anonymous and self.requester_pays:
            raise ValueError("an anonymous requester cannot pay. Remove one of the two keys")

    @property
    def given(self) -> dict[str, str | bool]:
        """The settings that the configuration sets explicitly, by name."""
        return {name: value for name, value in vars(self).items() if value not in ("", None)}

    def check_applies_to(self, schemes: set[str]) -> None:
        """Raise ValueError if a setting would have no effect on paths with these schemes."""
        if not schemes & ENDPOINT_VARIABLES.keys():
            raise ValueError("storage is for paths that start with s3://, gs:// or az://")
        for name in ("region", "requester_pays"):
            if name in self.given and "s3" not in schemes:
                raise ValueError(f"storage.{name} is supported only for s3://. Remove it")

    def route(self, scheme: str) -> Route:
        """Resolve the settings for one scheme.

        Raises ValueError for an environment variable or a profile that cannot be used.
        """
        if scheme not in ENDPOINT_VARIABLES:
            return Route()
        is_anonymous = self.anonymous
        if is_anonymous is None:
            is_anonymous = is_on(_ANONYMOUS_VARIABLES[scheme])
        if scheme == "s3":
            return self._to_s3(is_anonymous)
        endpoint = self.endpoint.rstrip("/") or _endpoint_variable(scheme)
        if scheme == "az":
            return _to_azure(endpoint, is_anonymous)
        endpoint = endpoint or _checked("gcs_base_url", google_credentials.endpoint_in_key())
        return Route(endpoint, is_anonymous, _is_providers_own("gs", endpoint))

    def _to_s3(self, is_anonymous: bool) -> Route:
        profile, endpoint = aws_profiles.read(), self.endpoint.rstrip("/")
        is_virtual_hosted = False
        if not endpoint and not is_on("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", profile.ignores_urls):
            endpoint = _endpoint_variable("s3")
            if not endpoint:
                endpoint = _checked("the AWS profile's endpoint_url", profile.endpoint)
                is_virtual_hosted = bool(endpoint) and profile.is_virtual_hosted
        requester_pays = self.requester_pays
        if requester_pays is None:
            is_word = os.environ.get("AWS_REQUEST_PAYER", "").lower() == "requester"
            requester_pays = is_word or is_on("AWS_REQUEST_PAYER")
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        return Route(
            endpoint,
            is_anonymous,
            may_use_role=_is_providers_own("s3", endpoint)
            and not is_on("AWS_EC2_METADATA_DISABLED"),
            region=self.region or region or profile.region or "us-east-1",
            requester_pays=requester_pays,
            is_virtual_hosted=is_on("AWS_VIRTUAL_HOSTED_STYLE_REQUEST", is_virtual_hosted),
        )


def _to_azure(endpoint: str, is_anonymous: bool) -> Route:
    account = os.environ.get("AZURE_STORAGE_ACCOUNT_NAME", "")
    if not account:
        raise ValueError("set AZURE_STORAGE_ACCOUNT_NAME to the container's account")
    is_emulator = not endpoint and is_on("AZURE_STORAGE_USE_EMULATOR")
    if is_emulator:
        emulator = os.environ.get("AZURITE_BLOB_STORAGE_URL") or "http://127.0.0.1:10000"
        endpoint = f"{_checked('AZURITE_BLOB_STORAGE_URL', emulator)}/{account}"
    elif not endpoint and is_on("AZURE_USE_FABRIC_ENDPOINT"):
        endpoint = f"https://{account}.blob.fabric.microsoft.com"
    may_use_role = _is_providers_own("az", endpoint)
    return Route(endpoint, is_anonymous, may_use_role, account=account, is_emulator=is_emulator)


def hub_endpoint() -> str:
    """Return the URL of the Hugging Face Hub. Raises ValueError if HF_ENDPOINT is malformed."""
    return _checked("HF_ENDPOINT", os.environ.get("HF_ENDPOINT", "")) or "https://huggingface.co"


def _endpoint_variable(scheme: str) -> str:
    variable = next(filter(os.environ.get, ENDPOINT_VARIABLES[scheme]), None)
    return _checked(variable, os.environ[variable]) if variable else ""


def _is_providers_own(scheme: str, endpoint: str) -> bool:
    """Return whether the endpoint belongs to the scheme's own cloud provider.

    The machine's role means nothing to another provider, and must not be sent there.
    """
    parts = urllib.parse.urlsplit(endpoint)
    is_known = re.fullmatch(_PROVIDERS_HOSTS[scheme], parts.hostname or "")
    return not endpoint or (parts.scheme == "https" and bool(is_known))


def _checked(name: str, endpoint: str) -> str:
    """Validate an endpoint and return it. Errors do not quote it, as it may hold a password."""
    parts = urllib.parse.urlsplit(endpoint)
    if endpoint and (parts.scheme not in ("http", "https") or not parts.hostname):
        raise ValueError(f"{name} must start with https:// or http://, and name a host")
    if any(sign in endpoint for sign in "@?#"):
        raise ValueError(f"{name} must contain no password and no query")
    return endpoint.rstrip("/")


def is_on(variable: str, otherwise: bool = False) -> bool:
    """Return a boolean environment variable, or `otherwise` if it is unset or empty.

    Raises ValueError for a value that means neither true nor false.
    """
    value = os.environ.get(variable, "").lower()
    if value and value not in _YES + _NO:
        raise ValueError(f"{variable} must be true or false")
    return value in _YES if value else otherwise
