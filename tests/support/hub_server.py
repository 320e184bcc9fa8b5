"""A stand-in for the Hub, with the behaviour that its client and its documentation describe."""

import hashlib
import io
import json
import re
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs, unquote, urlparse

import pyarrow.parquet as pq
from helpers import encode, hf_table, pixels

PAGE = 7
_ROUTE = re.compile(
    r"(/api)?/datasets/([\w.-]+/[\w.-]+)(?:/(revision|resolve|tree|paths-info)/(refs/convert/parquet|[^/]+))?(?:/(.*))?"
)


class Hub:
    """Repositories whose id has `private` need the token `secret`. `faults` are answers to give first."""

    def __init__(self):
        self.commits, self.refs, self.downloads, self.requests, self.faults = {}, {}, [], [], []
        self.is_down = False

    def commit(self, repo, files, branch="main"):
        files = {name: body.encode() if isinstance(body, str) else body for name, body in files.items()}
        commit = hashlib.sha1(repr((repo, len(self.commits))).encode()).hexdigest()
        self.commits[commit], self.refs[repo, branch] = files, commit
        return repo

    def handler(self):
        return type("Handler", (_Handler,), {"hub": self})


def _entry(path, files):
    if path not in files:
        return {"type": "directory", "path": path, "size": 0, "oid": "0" * 40}
    body = files[path]
    entry = {"type": "file", "path": path, "size": len(body), "oid": hashlib.sha1(body).hexdigest()}
    if not path.endswith((".md", ".yaml", ".py", ".csv", ".json")):
        entry["lfs"] = {"oid": hashlib.sha256(body).hexdigest(), "size": len(body), "pointerSize": 130}
    return entry


def _paths(files):
    folders = {name[:at] for name in files for at, letter in enumerate(name) if letter == "/"}
    return sorted({*files, *folders})


class _Handler(BaseHTTPRequestHandler):
    def reply(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        hub, url = self.hub, urlparse(self.path)
        self.query = parse_qs(
            self.rfile.read(int(self.headers.get("Content-Length", 0))).decode() or url.query
        )
        hub.requests.append(url.path)
        if hub.is_down:
            return None
        if hub.faults:
            status, headers = hub.faults.pop(0)
            return self.reply(status, **headers)
        if not (route := _ROUTE.fullmatch(unquote(url.path))):
            return self.reply(404)
        _, repo, action, revision, name = route.groups()
        is_allowed = "private" not in repo or self.headers.get("Authorization") == "Bearer secret"
        if (repo, "main") not in hub.refs or not is_allowed:
            return self.reply(401, X_Error_Code="RepoNotFound")
        if (commit := hub.refs.get((repo, revision or "main"), revision)) not in hub.commits:
            return self.reply(404, X_Error_Code="RevisionNotFound")
        files = hub.commits[commit]
        if action == "resolve":
            return self.file(files, name, commit)
        if action == "tree":
            return self.tree(files, name or "", url.path)
        if action == "paths-info":
            return self.reply(
                200, [_entry(path, files) for path in self.query["paths"] if path in _paths(files)]
            )
        siblings = [{"rfilename": name} for name in files][:PAGE]  # cut short, with no sign of it
        return self.reply(200, {"id": repo, "sha": commit, "siblings": siblings})

    do_HEAD = do_POST = do_GET

    def tree(self, files, folder, path):
        if folder and (folder in files or folder not in _paths(files)):
            return self.reply(404, X_Error_Code="EntryNotFound")
        is_deep, start = (
            self.query.get("recursive", [""])[0].lower() == "true",
            int(self.query.get("cursor", [0])[0]),
        )
        below = [own for own in _paths(files) if own.startswith(f"{folder}/") or not folder]
        found = [own for own in below if is_deep or own.rpartition("/")[0] == folder]
        following = (
            f'<http://{self.headers["Host"]}{path}?recursive={is_deep}&cursor={start + PAGE}>; rel="next"'
        )
        link = {"Link": following} if start + PAGE < len(found) else {}
        return self.reply(200, [_entry(own, files) for own in found[start : start + PAGE]], **link)

    def file(self, files, name, commit):
        if name not in files:
            return self.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        self.hub.downloads += [name] * (self.command == "GET")
        entry, body = _entry(name, files), files[name]
        headers = {"ETag": f'"{entry.get("lfs", entry)["oid"]}"', "X_Repo_Commit": commit}
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            piece = body[int(span[1]) : int(span[2]) + 1 if span[2] else None]
            span = f"bytes {span[1]}-{int(span[1]) + len(piece) - 1}/{len(body)}"
            return self.reply(206, piece, Content_Range=span, **headers)
        return self.reply(200, body, **headers)

    def log_message(self, *_):
        pass


CARD = """---
configs:
- {config_name: digits, default: true, data_files: [{split: train, path: d/train-*}, {split: test, path: d/test-*}]}
- {config_name: other, data_files: o.parquet}
---
"""


def parquet(table):
    pq.write_table(table, file := io.BytesIO())
    return file.getvalue()


def numbered(rows, first=0, shape=(6, 5)):
    return parquet(hf_table([encode(pixels(row, shape)) for row in range(first, first + rows)], first=first))


DATA = {
    "README.md": CARD,
    "d/train-0.parquet": numbered(6),
    "d/test-0.parquet": numbered(2, 6),
    "o.parquet": numbered(1, 9),
}
