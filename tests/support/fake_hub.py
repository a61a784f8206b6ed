"""A stand-in for the Hugging Face Hub on loopback, with a second port for its signed URLs."""

import collections
import hashlib
import http.server
import json
import math
import re
import sys
import threading
import time
import urllib.parse
from pathlib import Path

TOKEN = "hf_madeUpTokenForTests"
_PLAIN_ENDINGS = (".md", ".txt", ".json", ".jsonl", ".csv", ".gitattributes")
_API = re.compile(r"/api/datasets/([^/]+/[^/]+)/(revision|tree|auth-check)/?([^/]*)/?(.*)")
_RESOLVE = re.compile(r"/datasets/([^/]+/[^/]+)/(resolve)/([^/]+)/(.*)")
_CACHED = re.compile(r"/api/resolve-cache/datasets/([^/]+/[^/]+)()/([^/]+)/(.*)")

Request = collections.namedtuple("Request", "kind target headers")
_File = collections.namedtuple("_File", "data tag is_lfs")


def _file(path, data):
    data = data.encode() if isinstance(data, str) else data
    if path.endswith(_PLAIN_ENDINGS):
        return _File(data, hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest(), False)
    return _File(data, hashlib.sha256(data).hexdigest(), True)


class FakeHub:
    """Serves dataset repositories. Text files come from the Hub itself, and others by redirect.

    A request is of the kind "api", "resolve", "cache" (a text file's content) or "files" (a signed
    URL).
    """

    def __init__(self):
        self.gated, self.private = set(), set()
        """The names of the repositories that only TOKEN may read."""
        self.page_size = 1000
        self.redirects = True
        """If false, the Hub sends all files itself, as a mirror does."""
        self.requests, self.throttled = [], collections.Counter()
        """Every request so far, and the number of each kind that were answered with 429."""
        self.faults = collections.defaultdict(list)
        """For each kind, what the next requests get: a status, or "cut" for half of the body."""
        self.blobs = {}
        """The bytes that are sent for each content hash."""
        self._commits, self._refs, self._limits, self._signature = {}, {}, {}, 0
        self._servers = [_Server(each) for each in (self._answer, self._answer_signed)]
        self.endpoint, self._files_endpoint = (
            f"http://127.0.0.1:{each.server_port}" for each in self._servers
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def variables(self, home, token=TOKEN):
        """Return the environment variables that lead a server to this Hub. `token` may be ""."""
        return {
            "HF_ENDPOINT": self.endpoint,
            "HF_HOME": str(home),
            "HF_TOKEN": token,
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_OFFLINE": "0",
            "NO_PROXY": "127.0.0.1",
        }

    def push(self, repository, files, branch="main"):
        """Commit files to a branch or other reference, and return the commit's hash.

        `files` is a folder, or maps paths to bytes, to text, or to None for a deletion.
        """
        if isinstance(files, Path):
            found = filter(Path.is_file, files.rglob("*"))
            files = {str(path.relative_to(files)): path.read_bytes() for path in found}
        tree = dict(self._commits.get((repository, self._refs.get((repository, branch))), {}))
        tree |= {path: None if data is None else _file(path, data) for path, data in files.items()}
        tree = {path: file for path, file in tree.items() if file}
        self.blobs |= {file.tag: file.data for file in tree.values()}
        commit = hashlib.sha1(f"{self.endpoint} {len(self._commits)}".encode()).hexdigest()
        self._commits[repository, commit], self._refs[repository, branch] = tree, commit
        return commit

    def count(self, kind):
        """Return the number of requests of one kind so far."""
        return sum(each.kind == kind for each in self.requests)

    def expire_links(self):
        """Make all signed URLs so far invalid."""
        self._signature += 1

    def throttle(self, kind, seconds, header="RateLimit"):
        """Answer 429 for `seconds` from the next request of a kind. Or use "Retry-After"."""
        self._limits[kind] = [seconds, None, header]

    def _interference(self, kind, target, headers):
        self.requests.append(Request(kind, target, headers))
        if limit := self._limits.get(kind):
            limit[1] = limit[1] or time.monotonic() + limit[0]
            if (left := math.ceil(limit[1] - time.monotonic())) > 0:
                self.throttled[kind] += 1
                stated = f'"{kind}";r=0;t={left}' if limit[2] == "RateLimit" else left
                return 429, {limit[2]: stated}, b""
        if self.faults[kind] and self.faults[kind][0] != "cut":
            return self.faults[kind].pop(0), {}, b""
        return None

    def _answer(self, target, headers):
        path, _, query = target.partition("?")
        found = _API.fullmatch(path) or _RESOLVE.fullmatch(path) or _CACHED.fullmatch(path)
        if not found:
            self.requests.append(Request("unknown", target, headers))
            return 404, {}, b""
        repository, action, revision, inside = map(urllib.parse.unquote, found.groups())
        kind = {"resolve": "resolve", "": "cache"}.get(action, "api")
        if answer := self._interference(kind, target, headers):
            return answer
        given = headers["Authorization"]
        if given not in (None, f"Bearer {TOKEN}"):
            return 401, {"X-Error-Message": "Invalid credentials in Authorization header"}, b""
        exists = any(name == repository for name, _ in self._refs)
        if not exists or (repository in self.private and not given):
            return (404, {"X-Error-Code": "RepoNotFound"}, b"") if given else (401, {}, b"")
        is_barred = repository in self.gated and not given
        if is_barred and action not in ("revision", "tree"):
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if action == "auth-check":
            return 200, {}, b"OK"
        commit = self._refs.get((repository, revision), revision)
        if (tree := self._commits.get((repository, commit))) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if action == "revision":
            return 200, {}, json.dumps({"id": repository, "sha": commit}).encode()
        if action == "tree":
            return self._page(tree, inside, path, dict(urllib.parse.parse_qsl(query)), is_barred)
        if not (file := tree.get(inside)):
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        if kind == "cache" or not self.redirects:
            return self._content(kind, file.tag, headers, f'"{file.tag}"')
        described = {"X-Repo-Commit": commit, "X-Linked-Etag": f'"{file.tag}"'}
        if file.is_lfs:
            link = f"{self._files_endpoint}/{file.tag}?{self._signed_query}"
            return 302, described | {"X-Linked-Size": len(file.data), "Location": link}, b""
        link = f"/api/resolve-cache/datasets/{repository}/{commit}/{urllib.parse.quote(inside)}"
        return 307, described | {"Location": link}, b""

    @property
    def _signed_query(self):
        return f"disposition=inline%3B+name*%3DUTF-8%27%27a&Signature=secret~{self._signature}__"

    def _page(self, tree, folder, path, query, hides_hashes):
        start, entries = f"{folder}/" if folder else "", {}
        for name, file in tree.items():
            parts = name.removeprefix(start).split("/") if name.startswith(start) else []
            depth = len(parts) if query.get("recursive", "").lower() == "true" else 1
            for count in range(1, min(depth, len(parts)) + 1):
                entry = {"type": "directory", "path": start + "/".join(parts[:count]), "size": 0}
                entry["oid"] = "0" * 40
                if count == len(parts):
                    entry |= {"type": "file", "size": len(file.data), "oid": file.tag[:40]}
                    if file.is_lfs:
                        tag = "*" * 64 if hides_hashes else file.tag
                        entry["lfs"] = {"oid": tag, "size": len(file.data), "pointerSize": 130}
                entries[entry["path"]] = entry
        if folder and not entries:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        end, headers = int(query.get("cursor", 0)) + self.page_size, {}
        if end < len(entries):
            following = urllib.parse.urlencode(query | {"cursor": end})
            headers["Link"] = f'<{self.endpoint}{path}?{following}>; rel="next"'
        page = [entries[name] for name in sorted(entries)[end - self.page_size : end]]
        return 200, headers, json.dumps(page).encode()

    def _answer_signed(self, target, headers):
        if answer := self._interference("files", target, headers):
            return answer
        tag, _, query = target[1:].partition("?")
        if query != self._signed_query:
            return 403, {}, b"<Error><Code>AccessDenied</Code></Error>"
        return self._content("files", tag, headers, '"not-the-content-hash"')

    def _content(self, kind, tag, headers, etag):
        status, sent, data = 200, {"ETag": etag}, memoryview(self.blobs[tag])
        if wanted := headers["Range"]:
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            sent["Content-Range"] = f"bytes {first}-{min(last, len(data) - 1)}/{len(data)}"
            status, data = 206, data[first : last + 1]
        if self.faults[kind] and self.faults[kind].pop(0):
            return status, sent | {"Content-Length": len(data)}, data[: len(data) // 2]
        return status, sent, data


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, answer):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer = answer
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def handle_error(self, *arguments):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(*arguments)


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        status, headers, body = self.server.answer(self.path, self.headers)
        headers = {"Content-Length": len(body)} | headers
        self.close_connection = headers["Content-Length"] != len(body)
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET
