"""Servers on loopback."""

import gzip
import io
import json
import math
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlsplit

KEY, SECRET = "test-key", "test-secret"


class WebServer(ThreadingHTTPServer):
    """Serves a folder. Its attributes make it slow, unreliable, or deaf to `Range`."""

    request_queue_size = 256

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), lambda *args: _Handler(*args, directory=folder))
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.honours_ranges, self.lists, self.delay = True, True, 0
        self.compresses = None
        """Whether it uses gzip: "if allowed", "always" or None. Ranges then count those bytes."""
        self.retry_after = None
        """The `Retry-After` header of each error reply."""
        self.faults = iter(())
        """For each next GET: a status, "short" for half the range, "cut" to hang up, or None."""
        self.sent = []
        """The path and size of each reply."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client may hang up."""


class _Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def list_directory(self, path):
        return super().list_directory(path) if self.server.lists else self.send_error(404)

    def reply(self, status, data=b"", headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    def uses_gzip(self):
        is_allowed = "gzip" in self.headers.get("Accept-Encoding", "")
        return self.server.compresses == "always" or (self.server.compresses and is_allowed)

    def do_HEAD(self):
        if self.uses_gzip() and (file := Path(self.translate_path(self.path))).is_file():
            return self.reply(200, gzip.compress(file.read_bytes()), {"Content-Encoding": "gzip"})
        return super().do_HEAD()

    def do_GET(self):
        time.sleep(self.server.delay)
        file, fault = Path(self.translate_path(self.path)), next(self.server.faults, None)
        if isinstance(fault, int):
            after = self.server.retry_after
            return self.reply(fault, headers={"Retry-After": after} if after else {})
        if not file.is_file():
            return super().do_GET()
        zipped = gzip.compress(file.read_bytes(), mtime=0) if self.uses_gzip() else None
        start, stop = 0, (total := len(zipped) if zipped else file.stat().st_size)
        asked = self.server.honours_ranges and re.findall(r"\d+", self.headers.get("Range", ""))
        if asked:
            start, stop = int(asked[0]), min(int(asked[1]) + 1, total)
            stop = (start + stop) // 2 if fault == "short" else stop
            if start >= total:
                return self.send_error(416)
        with io.BytesIO(zipped) if zipped else file.open("rb") as opened:
            opened.seek(start)
            data = opened.read(stop - start)
        self.send_response(206 if asked else 200)
        if zipped:
            self.send_header("Content-Encoding", "gzip")
        if asked:
            self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{total}")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.server.sent.append((self.path, len(data)))
        self.close_connection = fault == "cut"
        return self.wfile.write(data[: len(data) // 2] if fault == "cut" else data)


class UnlistedBucket(WebServer):
    """Amazon's S3 for someone who has `s3:GetObject` and not `s3:ListBucket`.

    Its folder holds one for each bucket. A listing is refused, and so is a key that is absent.
    """

    def __init__(self, folder):
        super().__init__(folder)
        self.RequestHandlerClass = lambda *args: _UnlistedHandler(*args, directory=folder)
        self.is_open = True


class _UnlistedHandler(_Handler):
    def do_GET(self):
        if self.server.is_open and Path(self.translate_path(self.path)).is_file():
            return super().do_HEAD() if self.command == "HEAD" else super().do_GET()
        error = b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"
        return self.reply(403, error, {"Content-Type": "application/xml"})

    do_HEAD = do_GET


class CloudMock(WebServer):
    """The few calls of Google Cloud Storage and of the Hugging Face Hub that a store needs.

    Its folder is the bucket `bucket`, and the branch `main` of the dataset `a/b`.
    """

    TOKEN = "hf_test_token"

    def __init__(self, folder):
        super().__init__(folder)
        self.RequestHandlerClass = lambda *args: _CloudHandler(*args, directory=folder)
        self.permissions = {"get", "list", "write"}
        """What the bucket allows."""
        self.written, self.throttled, self.cache_control = {}, [], {}
        """When each object was written, those that were written too soon, and their metadata."""
        self.access = "public"
        """One of "public", "gated" and "private". The last two need `TOKEN`."""
        self.limited_until = 0
        """The Hub's rate limit is used up until this `time.monotonic()`."""
        self.hub_requests, self.downloads = [], []
        """The paths that the Hub was asked for, and the files that were asked for whole."""


class _CloudHandler(_Handler):
    def answer(self, status, body, headers=()):
        headers = {"Content-Type": "application/json", **dict(headers)}
        self.reply(status, json.dumps(body).encode(), headers)

    def fail(self, status, message):
        self.answer(status, {"error": {"code": status, "message": message}})

    def hub_fail(self, status, code):
        self.answer(status, {"error": code}, {"X-Error-Code": code})

    def parse_url(self):
        url = urlsplit(self.path)
        return unquote(url.path), dict(parse_qsl(url.query)), Path(self.directory)

    def describe(self, file):
        name, size = str(file.relative_to(self.directory)), file.stat().st_size
        google = {"name": name, "bucket": "bucket", "updated": "2020-01-01T00:00:00.000Z"}
        hub = {"path": name, "type": "file" if file.is_file() else "directory", "oid": "0"}
        return google | hub | {"size": size}

    def send_file(self, name):
        self.path = f"/{quote(name)}"
        super().do_GET()

    def do_GET(self):
        path, query, root = self.parse_url()
        if path.startswith("/cdn/"):
            self.server.downloads += [] if "Range" in self.headers else [path]
            return self.send_file(path.removeprefix("/cdn/"))
        if "/storage/v1/" not in path:
            return self.hub(path, root)
        name = path.partition("/b/bucket/o/")[2]
        # Only those who may list a bucket are told that it lacks an object.
        needed = "get" if (root / name).is_file() else "list"
        if needed not in self.server.permissions:
            return self.fail(403, f"Caller does not have storage.objects.{needed} access.")
        if path == "/storage/v1/b/bucket/o":
            inside = sorted((root / query.get("prefix", "")).glob("*"))
            folders = [f"{x.relative_to(root)}/" for x in inside if any(x.glob("*"))]
            items = [self.describe(x) for x in inside if x.is_file()]
            listing = {"kind": "storage#objects", "items": items, "prefixes": folders}
            return self.answer(200, listing)
        if not (root / name).is_file():
            return self.fail(404, "No such object.")
        if path.startswith("/download/"):
            return self.send_file(name)
        return self.answer(200, self.describe(root / name))

    def hub(self, path, root, asked=()):
        server = self.server
        server.hub_requests.append(path)
        if (wait := server.limited_until - time.monotonic()) > 0:
            kind = "api" if path.startswith("/api/") else "resolvers"
            return self.answer(429, {}, {"RateLimit": f'"{kind}";r=0;t={math.ceil(wait)}'})
        found = re.fullmatch(r"(?:/api)?/datasets/a/b(?:/([\w-]+)/([^/]+)/?(.*))?", path)
        is_known = self.headers.get("Authorization") == f"Bearer {server.TOKEN}"
        if not found or (server.access == "private" and not is_known):
            return self.hub_fail(404 if "Authorization" in self.headers else 401, "RepoNotFound")
        call, revision, name = found.groups("")
        if revision not in ("", "main"):
            return self.hub_fail(404, "RevisionNotFound")
        if call == "resolve" and server.access == "gated" and not is_known:
            return self.hub_fail(403 if "Authorization" in self.headers else 401, "GatedRepo")
        if call in ("", "revision"):
            return self.answer(200, {"id": "a/b"})
        if call == "paths-info":
            return self.answer(200, [self.describe(root / x) for x in asked if (root / x).exists()])
        if call == "tree" and (root / name).is_dir():
            return self.answer(200, list(map(self.describe, (root / name).iterdir())))
        if call == "resolve" and (root / name).is_file():
            return self.reply(302, headers={"Location": f"/cdn/{quote(name)}"})
        return self.hub_fail(404, "EntryNotFound")

    def refuses_write(self, name):
        """Google allows one write a second to a name."""
        if "write" not in self.server.permissions:
            self.fail(403, "Caller does not have storage.objects.create access.")
        elif time.monotonic() - self.server.written.get(name, -1) < 1:
            self.server.throttled.append(name)
            self.fail(429, "The object exceeded the rate limit for object mutation operations.")
        else:
            self.server.written[name] = time.monotonic()
            return False
        return True

    def do_POST(self):
        path, query, root = self.parse_url()
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if "paths-info" in path:
            return self.hub(
                path, root, [x for key, x in parse_qsl(body.decode()) if key == "paths"]
            )
        boundary = body.partition(b"\n")[0]
        text, data = (x.partition(b"\n\n")[2][:-1] for x in body.split(boundary)[1:3])
        name = (metadata := json.loads(text))["name"]
        if query.get("ifGenerationMatch") == "0" and (root / name).exists():
            return self.fail(412, "It exists.")
        if self.refuses_write(name):
            return None
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
        self.server.cache_control[name] = metadata.get("cacheControl")
        return self.answer(200, self.describe(root / name))

    def do_DELETE(self):
        path, _, root = self.parse_url()
        if not (root / (name := path.removeprefix("/storage/v1/b/bucket/o/"))).is_file():
            self.fail(404, "No such object.")
        elif not self.refuses_write(name):
            (root / name).unlink()
            self.reply(204)


def free_ports(count):
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


@contextmanager
def s3_server(kind, folder):
    """The endpoint of a real S3 server, "moto" or "seaweedfs", that has the bucket `bucket`."""
    import boto3
    from botocore.config import Config

    port, *others = free_ports(8)
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    if kind == "seaweedfs":
        credentials = [{"accessKey": KEY, "secretKey": SECRET}]
        identity = {
            "name": "test",
            "credentials": credentials,
            "actions": ["Admin", "Read", "Write"],
        }
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        names = [f"{x}.port{y}" for x in ("s3", "master", "volume", "filer") for y in ("", ".grpc")]
        command = [shutil.which("weed"), "server", "-s3", f"-s3.config={folder}/s3.json"]
        command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.port.iceberg=0", f"-dir={folder}"]
        command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=64"]
        command += ["-volume.minFreeSpace=0"]
        command += [f"-{name}={x}" for name, x in zip(names, [port, *others], strict=True)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            endpoint = f"http://127.0.0.1:{port}"
            client = boto3.client(
                "s3",
                "us-east-1",
                endpoint_url=endpoint,
                aws_access_key_id=KEY,
                aws_secret_access_key=SECRET,
                config=Config(retries={"max_attempts": 0}),
            )
            deadline = time.monotonic() + 90
            while not _is_ready(client):
                assert server.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.2)
            client.close()
            yield endpoint
        finally:
            server.kill()


def _is_ready(client):
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        if not client.list_buckets()["Buckets"]:
            client.create_bucket(Bucket="bucket")
        return client.put_object(Bucket="bucket", Key="ready", Body=b"1" * 10_000)
    except (BotoCoreError, ClientError):
        return False
