"""A web server for a folder, with ranges.

Run: python file_server.py FOLDER LATENCY_SECONDS [BYTES_A_SECOND]
"""

import os
import re
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Files(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    folder, latency, sent = ".", 0.0, 0
    rate, busy_until, lock = None, 0.0, threading.Lock()

    def do_GET(self):
        if self.path == "/sent":
            self.reply(200, len(count := str(Files.sent).encode()))
            self.wfile.write(count)
            return
        time.sleep(self.latency)
        path = os.path.join(self.folder, os.path.normpath(self.path).lstrip("/"))
        if not os.path.isfile(path):
            self.reply(404, 0)
            return
        wanted, size = (
            re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")),
            os.path.getsize(path),
        )
        start, stop = (min(int(wanted[1]), size), min(int(wanted[2]) + 1, size)) if wanted else (0, size)
        self.reply(206 if wanted else 200, stop - start, wanted and f"bytes {start}-{stop - 1}/{size}")
        self.send(path, start, stop)

    def send(self, path, start, stop):
        Files.sent += (stop - start) * (not path.endswith("zarr.json"))
        if self.rate:  # one link, which all requests queue for
            with self.lock:
                done = Files.busy_until = max(Files.busy_until, time.monotonic()) + (stop - start) / self.rate
            time.sleep(max(done - time.monotonic(), 0))
        with open(path, "rb") as file:
            if start < stop:
                self.connection.sendfile(file, start, stop - start)

    def reply(self, status, length, span=None):
        self.send_response(status)
        if span:
            self.send_header("Content-Range", span)
        self.send_header("Content-Length", str(length))
        self.end_headers()

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    Files.folder, Files.latency = sys.argv[1], float(sys.argv[2])
    Files.rate = float(sys.argv[3]) if len(sys.argv) > 3 else None
    ThreadingHTTPServer.request_queue_size = 128
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        print(server.server_port, flush=True)
        server.serve_forever()
