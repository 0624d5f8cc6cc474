"""A web server on loopback that can be made slow, careless or unreliable."""

import re
import threading
import time
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class WebServer(ThreadingHTTPServer):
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
