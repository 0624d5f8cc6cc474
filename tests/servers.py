"""Servers on loopback."""

import json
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

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

KEY, SECRET = "test-key", "test-secret"


class WebServer(ThreadingHTTPServer):
    """It can be made slow, careless or unreliable."""

    request_queue_size = 256

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), lambda *args: _Handler(*args, directory=folder))
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.honours_ranges, self.lists, self.delay = True, True, 0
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

    def do_GET(self):
        time.sleep(self.server.delay)
        file, fault = Path(self.translate_path(self.path)), next(self.server.faults, None)
        if isinstance(fault, int):
            return self.send_error(fault)
        if not file.is_file():
            return super().do_GET()
        start, stop = 0, (total := file.stat().st_size)
        asked = self.server.honours_ranges and re.findall(r"\d+", self.headers.get("Range", ""))
        if asked:
            start, stop = int(asked[0]), min(int(asked[1]) + 1, total)
            stop = (start + stop) // 2 if fault == "short" else stop
            if start >= total:
                return self.send_error(416)
        with file.open("rb") as opened:
            opened.seek(start)
            data = opened.read(stop - start)
        self.send_response(206 if asked else 200)
        if asked:
            self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{total}")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.server.sent.append((self.path, len(data)))
        self.close_connection = fault == "cut"
        return self.wfile.write(data[: len(data) // 2] if fault == "cut" else data)


class CloudMock(WebServer):
    """The few calls of Google Cloud Storage and of the Hugging Face Hub that a store needs."""

    def __init__(self, folder):
        super().__init__(folder)
        self.RequestHandlerClass = lambda *args: _CloudHandler(*args, directory=folder)


class _CloudHandler(_Handler):
    def reply(self, status, body):
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def parsed(self):
        url = urlsplit(self.path)
        return unquote(url.path), dict(parse_qsl(url.query)), Path(self.directory)

    def described(self, file):
        name, size = str(file.relative_to(self.directory)), file.stat().st_size
        google = {"name": name, "bucket": "bucket", "updated": "2020-01-01T00:00:00.000Z"}
        hub = {"path": name, "type": "file" if file.is_file() else "directory", "oid": "0"}
        return google | hub | {"size": size}

    def do_GET(self):
        path, query, root = self.parsed()
        if found := re.fullmatch(
            r"/download/storage/v1/b/bucket/o/(.*)|.*/resolve/main/(.*)", path
        ):
            self.path = f"/{quote(found[1] or found[2])}"
            return super().do_GET()
        if path == "/storage/v1/b/bucket/o":
            inside = sorted((root / query.get("prefix", "")).glob("*"))
            folders = [f"{x.relative_to(root)}/" for x in inside if any(x.glob("*"))]
            items = [self.described(x) for x in inside if x.is_file()]
            return self.reply(200, {"kind": "storage#objects", "items": items, "prefixes": folders})
        if (file := root / path.removeprefix("/storage/v1/b/bucket/o/")).is_relative_to(
            root
        ) and file.is_file():
            return self.reply(200, self.described(file))
        if (found := re.fullmatch(r"/api/datasets/a/b/tree/main/?(.*)", path)) and (
            root / found[1]
        ).is_dir():
            return self.reply(200, list(map(self.described, (root / found[1]).iterdir())))
        if re.fullmatch(r"/api/datasets/a/b(/revision/main)?", path):
            return self.reply(200, {"id": "a/b"})
        self.send_response(404)
        self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("Content-Length", "0")
        return self.end_headers()

    def do_POST(self):
        (path, query, root), body = (
            self.parsed(),
            self.rfile.read(int(self.headers["Content-Length"])),
        )
        if "paths-info" in path:
            files = [root / x for key, x in parse_qsl(body.decode()) if key == "paths"]
            return self.reply(200, [self.described(file) for file in files if file.exists()])
        boundary = body.partition(b"\n")[0]
        metadata, data = (x.partition(b"\n\n")[2][:-1] for x in body.split(boundary)[1:3])
        file = root / json.loads(metadata)["name"]
        if query.get("ifGenerationMatch") == "0" and file.exists():
            return self.reply(412, {"error": {"code": 412, "message": "It exists."}})
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data)
        return self.reply(200, self.described(file))

    def do_DELETE(self):
        path, _, root = self.parsed()
        (root / path.removeprefix("/storage/v1/b/bucket/o/")).unlink(missing_ok=True)
        self.reply(200, {})


def free_ports(count):
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


@contextmanager
def s3_server(kind, folder):
    """The endpoint of a real S3 server, "moto" or "seaweedfs", that has the bucket `bucket`."""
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
    try:
        if not client.list_buckets()["Buckets"]:
            client.create_bucket(Bucket="bucket")
        return client.put_object(Bucket="bucket", Key="ready", Body=b"1" * 10_000)
    except (BotoCoreError, ClientError):
        return False
