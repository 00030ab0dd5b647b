"""One bucket on loopback, which answers the reading calls of S3 and of Google Cloud Storage."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

TIME = "2026-01-01T00:00:00.000Z"
VARIABLES = {
    "AWS_ENDPOINT_URL": "{address}",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "planted-secret",
    "STORAGE_EMULATOR_HOST": "{address}",
    "FSSPEC_GS_TOKEN": "anon",
    "FSSPEC_GCS_TOKEN": "anon",
    "GCSFS_NO_TELEMETRY": "1",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "NO_GCE_CHECK": "true",
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, objects = urlsplit(self.path), self.server.objects
        path, query = unquote(url.path), dict(parse_qsl(url.query))
        is_google = "storage/v1/b/" in path
        bucket, _, name = path.rpartition("storage/v1/b")[2].lstrip("/").partition("/")
        name = name.removeprefix("o").removeprefix("/") if is_google else name
        if bucket != "bucket" or (name and name not in objects):
            self.answer(404, b'{"error": {"code": 404}}' if is_google else b"")
        elif not name:
            names, folders = self.listing(query.get("prefix", ""), query.get("delimiter"))
            self.answer(200, (self.as_json if is_google else self.as_xml)(names, folders).encode())
        elif is_google and query.get("alt") != "media":
            self.answer(200, json.dumps(self.facts(name)).encode())
        else:
            self.server.downloads += self.command == "GET"
            self.answer(200, objects[name], self.facts(name)["crc32c"])

    do_HEAD = do_GET

    def listing(self, prefix, delimiter):
        rests = sorted(n.removeprefix(prefix) for n in self.server.objects if n.startswith(prefix))
        deeper = [rest for rest in rests if delimiter and delimiter in rest]
        folders = sorted({f"{prefix}{rest.partition('/')[0]}/" for rest in deeper})
        return [prefix + rest for rest in rests if rest not in deeper], folders

    def facts(self, name):
        content = self.server.objects[name]
        digest = hashlib.md5(content).hexdigest()
        facts = {"kind": "storage#object", "bucket": "bucket", "name": name, "updated": TIME}
        return facts | {"size": str(len(content)), "crc32c": digest}

    def as_json(self, names, folders):
        items = list(map(self.facts, names))
        return json.dumps({"kind": "storage#objects", "items": items, "prefixes": folders})

    def as_xml(self, names, folders):
        entries = [
            f"<Contents><Key>{escape(each['name'])}</Key><Size>{each['size']}</Size>"
            f'<ETag>"{each["crc32c"]}"</ETag></Contents>'
            for each in map(self.facts, names)
        ]
        entries += [f"<CommonPrefixes><Prefix>{x}</Prefix></CommonPrefixes>" for x in folders]
        count = f"<KeyCount>{len(entries)}</KeyCount><IsTruncated>false</IsTruncated>"
        return f"<ListBucketResult>{count}{''.join(entries)}</ListBucketResult>"

    def answer(self, status, body, tag=""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{tag}"')
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *words):
        pass


@contextlib.contextmanager
def serving(objects, monkeypatch):
    """Points both clients at it, and keeps them from looking for a metadata server."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.objects, server.downloads = objects, 0
        address = f"http://127.0.0.1:{server.server_port}"
        for name, value in VARIABLES.items():
            monkeypatch.setenv(name, value.format(address=address))
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()
