"""Hub ids, through Hugging Face's client and a stand-in for the Hub on loopback."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote, urlparse

import pytest
from helpers import CLASSES, assert_rows, encode, numbered_parquet, pack, pixels, serving

import fastimg

CARD = b"""---
configs:
- {config_name: digits, default: true, data_files: [{split: train, path: d/train-*}, {split: test, path: d/test-*}]}
- {config_name: other, data_files: o.parquet}
---
"""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves owner/data at two revisions and owner/private, and lists the files that were downloaded."""

    def parquet(rows, first):
        return numbered_parquet(tmp_path / "x.parquet", rows, first).read_bytes()

    main = {
        "README.md": CARD,
        "d/train-0.parquet": parquet(6, 0),
        "d/test-0.parquet": parquet(2, 6),
        "o.parquet": parquet(1, 9),
    }
    commits = {"a" * 40: main, "b" * 40: {"train.parquet": parquet(3, 30)}}
    revisions = {"main": "a" * 40, "v1": "b" * 40}
    pictures = {f"train/{CLASSES[row]}/{row}.png": encode(pixels(row)) for row in range(3)}
    others = {
        "folders": pictures,
        "zipped": {
            "banner.png": encode(pixels(9)),
            "all.zip": pack(tmp_path / "all", pictures, "zip").read_bytes(),
        },
    }
    for number, (name, files) in enumerate(others.items()):
        revisions[name], commits[str(number) * 40] = str(number) * 40, files
    downloads = []
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))

    class Handler(BaseHTTPRequestHandler):
        def reply(self, status, body=b"", **headers):
            self.send_response(status)
            for name, value in {**headers, "Content_Length": len(body)}.items():
                self.send_header(name.replace("_", "-"), str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def do_GET(self):
            pattern = r"(/api)?/datasets/(owner/\w+)(?:/(?:revision|resolve)/(\w+))?(?:/(.*))?"
            api, repo, revision, name = re.fullmatch(pattern, unquote(urlparse(self.path).path)).groups()
            allowed = self.headers.get("Authorization") == "Bearer secret"
            commit = revisions.get(revision or "main", revision)
            if repo != "owner/data" and not (repo == "owner/private" and allowed):
                self.reply(401, X_Error_Code="RepoNotFound")
            elif commit not in commits:
                self.reply(404, X_Error_Code="RevisionNotFound")
            elif api:
                siblings = [{"rfilename": name, "size": len(body)} for name, body in commits[commit].items()]
                self.reply(200, json.dumps({"id": repo, "sha": commit, "siblings": siblings}).encode())
            else:
                downloads.extend([name] if self.command == "GET" else [])
                body = commits[commit][name]
                self.reply(200, body, ETag=hashlib.sha1(body).hexdigest(), X_Repo_Commit=commit)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with serving(Handler) as address:
        monkeypatch.setenv("HF_ENDPOINT", address)
        yield downloads


def test_only_the_wanted_files_are_downloaded(hub, converted):
    assert_rows(converted("owner/data", split="test"), [6, 7])
    assert hub == ["README.md", "d/test-0.parquet"]
    assert_rows(converted("owner/data"), range(6))
    assert converted.report.splits == {"train": 6, "test": 2}
    assert hub[2:] == ["d/train-0.parquet"]


@pytest.mark.parametrize("revision", ["folders", "zipped"])
def test_repositories_of_image_files(hub, converted, revision):
    assert_rows(converted("owner/data", revision=revision), range(3))


def test_config_revision_and_token(hub, converted):
    assert_rows(converted("hf://datasets/owner/data", config="other"), [9])
    assert_rows(converted("owner/data", revision="v1"), range(30, 33))
    store = converted("owner/private", token="secret")
    assert_rows(store, range(6))
    with open(f"{store.path}/zarr.json") as root:
        assert "secret" not in root.read()


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("owner/private", {}, "not a local path.*token="),
        ("owner/data", {"revision": "v9"}, "no revision 'v9'"),
        ("owner/data", {"config": "x"}, "no config 'x'; it has 'digits', 'other'"),
        ("owner/data.parquet", {}, "does not exist"),
    ],
)
def test_errors(hub, converted, source, options, message):
    with pytest.raises(fastimg.Error, match=message):
        converted(source, **options)
