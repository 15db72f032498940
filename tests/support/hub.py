"""A small Hub on loopback, which serves folders as repositories and counts the bytes it sends."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

ROUTE = re.compile(
    r"/(?P<api>api/)?(?:datasets/|models/)?(?P<name>lab/[^/]+)"
    r"(?:/(?P<action>resolve|tree|revision|paths-info)/(?P<revision>[^/]+)/?(?P<path>.*))?"
)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        headers = {"Content-Length": len(body)} | {
            k.replace("_", "-"): v for k, v in headers.items()
        }
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            with suppress(ConnectionError):
                self.wfile.write(body)
            self.server.sent += len(body)

    def send_file(self, path, commit):
        if not path.is_file():
            self.answer(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
            return
        size = path.stat().st_size
        tag = hashlib.sha1(bytes(path)).hexdigest()
        headers = {"ETag": f'"{tag}"', "X_Repo_Commit": commit, "Accept_Ranges": "bytes"}
        if self.command == "HEAD":
            self.answer(200, Content_Length=size, **headers)
            return
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "bytes=0-"))
        first, last = int(asked[1]), min(int(asked[2] or size), size - 1)
        with path.open("rb") as file:
            file.seek(first)
            body = file.read(last + 1 - first)
        status = 206 if "Range" in self.headers else 200
        self.answer(status, body, Content_Range=f"bytes {first}-{last}/{size}", **headers)

    def do_GET(self):
        url = urlsplit(self.path)
        posted = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        route = ROUTE.fullmatch(unquote(url.path))
        commits = self.server.commits.get(route["name"]) if route else None
        if not commits:
            self.answer(404, X_Error_Code="RepoNotFound")
            return
        commit = route["revision"] if route["revision"] in commits else list(commits)[-1]
        root = commits[commit]
        if route["action"] == "resolve":
            if Path(route["path"]).name in self.server.gated:
                self.answer(401)
            else:
                self.send_file(root / route["path"], commit)
            return
        if route["action"] == "tree":
            deep = "recursive=true" in url.query.lower()
            found = entries(root, (root / route["path"]).glob("**/*" if deep else "*"))
        elif route["action"] == "paths-info":
            asked = json.loads(posted) if posted.startswith("{") else parse_qs(posted)
            found = entries(root, (root / name for name in asked["paths"]))
        else:
            files = [{"rfilename": entry["path"]} for entry in entries(root, root.rglob("*.*"))]
            found = {"id": route["name"], "sha": commit, "siblings": files}
        self.answer(200, json.dumps(found).encode(), Content_Type="application/json")

    do_HEAD = do_POST = do_GET


def entries(root, paths):
    return [
        {
            "type": "file" if path.is_file() else "directory",
            "path": path.relative_to(root).as_posix(),
            "size": path.stat().st_size,
            "oid": hashlib.sha1(bytes(path)).hexdigest(),
        }
        for path in sorted(paths)
        if path.exists()
    ]


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.gated, self.sent = {}, set(), 0

    def push(self, name, folder):
        """Make a folder the newest commit of `lab/NAME`."""
        folder = Path(folder).absolute()
        commit = hashlib.sha1(bytes(folder)).hexdigest()
        self.commits.setdefault(f"lab/{name}", {})[commit] = folder
        return commit

    def variables(self, home):
        """For the processes that are to use it, with an empty cache in `home`."""
        address = f"http://127.0.0.1:{self.server_port}"
        cache = Path(home).absolute()
        return {"HF_ENDPOINT": address, "HF_HOME": str(cache), "HF_HUB_CACHE": str(cache / "hub")}


@contextmanager
def serving():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
