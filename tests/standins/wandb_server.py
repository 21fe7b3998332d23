"""Stands in for W&B's server, as far as the real client needs: runs, files, views and artifacts.

In a test: `with WandbServer() as server`. Alone: `python tests/standins/wandb_server.py HOST PORT`.
"""

import base64
import gzip
import json
import re
import sys
import threading
from collections import Counter
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit

KEY = "5eed" * 10
ENTITY = "me"
HANG = "hang"
NULL = "null"  # HTTP 200, with an error and null for what was asked
_MANIFEST = "wandb_manifest.json"


@dataclass
class Run:
    about: dict = field(default_factory=dict)  # what UpsertBucket was given
    lines: dict = field(default_factory=dict)  # history, by offset, so that a repeated request is harmless
    summary: dict = field(default_factory=dict)
    ending: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)
    # W&B serves the last row and the summary from a cache. While this is set, they are those of (rows, summary).
    cached: tuple | None = None

    @property
    def history(self):
        return [json.loads(line) for _, line in sorted(self.lines.items())]

    @property
    def steps(self):
        return [row["_step"] for row in self.history]

    @property
    def config(self):
        return {
            key: item["value"] for key, item in json.loads(self.about["config"]).items() if key != "_wandb"
        }


@dataclass
class Artifact:
    id: str
    given: dict  # what CreateArtifact was given
    version: int
    state: str = "PENDING"
    files: dict = field(default_factory=dict)

    @property
    def name(self):
        return self.given["artifactCollectionName"]


class WandbServer(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, host="127.0.0.1", port=0):
        super().__init__((host, port), _Handler)
        self.url = f"http://{host}:{self.server_port}"
        self.runs, self.views, self.artifacts = {}, {}, {}
        self.calls = Counter()
        self.rows_received = 0
        self.stop_pressed = False  # on every run's page
        self.deleted = {}  # ids that can never be used again -> the HTTP status that says so
        self.fail = {}  # a call's name, or "*" -> an HTTP status, HANG or NULL
        self.lock, self.closed = threading.Lock(), threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closed.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # clients get killed on purpose
            super().handle_error(request, client_address)

    @property
    def environment(self):
        return {"WANDB_BASE_URL": self.url, "WANDB_API_KEY": KEY}

    def named(self, name):
        (run,) = [run for run in list(self.runs.values()) if run.about.get("displayName") == name]
        return run

    def stream(self, run_id, body):
        run, files = self.runs[run_id], body.pop("files", None) or {}
        if history := files.get("wandb-history.jsonl"):
            run.lines.update(enumerate(history["content"], history["offset"]))
            self.rows_received += len(history["content"])
        if summary := files.get("wandb-summary.json"):
            run.summary = json.loads(summary["content"][-1])
        run.ending.update(body)

    def files_of(self, kind, owner):
        return (self.runs if kind == "run" else self.artifacts)[owner].files

    def link(self, kind, owner, name):
        return f"{self.url}/storage/{kind}/{owner}/{quote(name)}"

    def versions(self, name):
        return [one for one in self.artifacts.values() if one.name == name and one.state == "COMMITTED"]

    def manifest(self, owner):
        file = {"id": owner, "uploadUrl": self.link("artifact", owner, _MANIFEST), "uploadHeaders": []}
        return {"artifactManifest": {"id": owner, "file": file}}

    def described(self, artifact):
        given = artifact.given
        project = {"name": given["projectName"], "entity": {"name": given["entityName"]}}
        sizes = [len(data) for name, data in artifact.files.items() if name != _MANIFEST]
        return dict.fromkeys(["description", "historyStep", "commitHash", "updatedAt"]) | {
            "__typename": "Artifact",
            "id": artifact.id,
            "artifactSequence": {"__typename": "ArtifactSequence", "name": artifact.name, "project": project},
            "versionIndex": artifact.version,
            "artifactType": {"name": given["artifactTypeName"]},
            "metadata": given.get("metadata"),
            "ttlDurationSeconds": -2,
            "ttlIsInherited": False,
            "tags": [],
            "state": artifact.state,
            "size": sum(sizes),
            "digest": given["digest"],
            "fileCount": len(sizes),
            "createdAt": "2026-01-01T00:00:00",
            "aliases": [],
        }

    # Each method below answers the GraphQL operation of its name.

    def Viewer(self, _):
        return {
            "viewer": {"id": "u", "entity": ENTITY, "username": ENTITY, "flags": "{}", "teams": {"edges": []}}
        }

    GetViewer = GetDefaultEntity = Unnamed = Viewer

    def UpsertBucket(self, given):
        name = given.get("name") or given["id"]
        run = self.runs.setdefault(name, Run())
        run.about.update({key: value for key, value in given.items() if value is not None})
        if given.get("summaryMetrics"):  # it replaces the whole, as in the client's `HTTPSummary`
            run.summary = json.loads(given["summaryMetrics"])
        project = {
            "id": "p",
            "name": run.about.get("project"),
            "entity": {"id": "e", "name": run.about.get("entity") or ENTITY},
        }
        bucket = {"id": name, "name": name, "displayName": run.about.get("displayName"), "project": project}
        return {"upsertBucket": {"bucket": bucket, "inserted": True}}

    def RunResumeStatus(self, given):
        bucket = None
        if run := self.runs.get(given["name"]):
            rows, summary = run.cached or (len(run.lines), run.summary)
            bucket = {
                "id": given["name"],
                "name": given["name"],
                "config": run.about.get("config", "{}"),
                "summaryMetrics": json.dumps(summary),
                "historyTail": json.dumps([run.lines[rows - 1]] if rows else []),
                "historyLineCount": len(run.lines),
                "eventsTail": "[]",
                "eventsLineCount": 0,
                "logLineCount": 0,
                "tags": run.about.get("tags", []),
                "wandbConfig": '{"t": 1}',
            }
        return {
            "model": {
                "id": "p",
                "name": given["project"],
                "entity": {"id": "e", "name": ENTITY},
                "bucket": bucket,
            }
        }

    def RunStoppedStatus(self, _):
        return {"project": {"run": {"stopped": self.stop_pressed}}}

    def CreateRunFiles(self, given):
        files = [{"name": name, "uploadUrl": self.link("run", given["run"], name)} for name in given["files"]]
        return {"createRunFiles": {"runID": given["run"], "uploadHeaders": [], "files": files}}

    def Views(self, given):
        edges = [{"node": {"id": given["name"]}}] if given["name"] in self.views else []
        return {"project": {"allViews": {"edges": edges}}}

    def UpsertView2(self, given):
        self.views[given["name"]] = given
        return {"upsertView": {"view": {"id": given["name"], "name": given["name"]}, "inserted": True}}

    def CreateArtifact(self, given):
        given = given["input"]
        others = self.versions(given["artifactCollectionName"])
        newest = others[-1] if others else None
        if newest and newest.given["digest"] == given["digest"]:
            artifact = newest
        else:
            number = sum(other.name == given["artifactCollectionName"] for other in self.artifacts.values())
            artifact = Artifact(f"a{len(self.artifacts):07d}", given, number)
            self.artifacts[artifact.id] = artifact  # the client decodes an id as base64
        sequence = {"latestArtifact": newest and {"id": newest.id}}
        return {
            "createArtifact": {
                "artifact": {"id": artifact.id, "state": artifact.state, "artifactSequence": sequence}
            }
        }

    def CreateArtifactManifest(self, given):
        return {"createArtifactManifest": self.manifest(given["artifactID"])}

    def UpdateArtifactManifest(self, given):
        return {"updateArtifactManifest": self.manifest(given["artifactManifestID"])}

    def CreateArtifactFiles(self, given):
        nodes = [
            {
                "storagePath": file["name"],
                "uploadUrl": self.link("artifact", file["artifactID"], file["name"]),
                "uploadHeaders": [],
                "artifact": {"id": file["artifactID"]},
            }
            for file in given["artifactFiles"]
        ]
        return {"createArtifactFiles": {"files": _page(nodes)}}

    def CommitArtifact(self, given):
        artifact = self.artifacts[given["artifactID"]]
        artifact.state = "COMMITTED"
        return {"commitArtifact": {"artifact": {"id": artifact.id, "digest": artifact.given["digest"]}}}

    def ClientIDMapping(self, given):
        found = [one.id for one in self.artifacts.values() if one.given.get("clientID") == given["clientID"]]
        return {"clientIDMapping": {"serverID": found[0]} if found else None}

    def ArtifactByID(self, given):
        return {"artifact": self.described(self.artifacts[given["id"]])}

    def ArtifactByName(self, given):
        name, _, version = given["name"].partition(":")
        found = [one for one in self.versions(name) if version in ("latest", f"v{one.version}")]
        return {"project": {"artifact": self.described(found[-1]) if found else None}}

    ArtifactType = ArtifactByName

    def ProjectArtifacts(self, given):
        found = self.versions(given["collection"])
        page = _page([self.described(one) for one in found])
        for edge in page["edges"]:
            edge["version"] = f"v{edge['node']['versionIndex']}"
        collection = {"__typename": "ArtifactSequence", "artifacts": page} if found else None
        return {"project": {"artifactType": {"artifactCollection": collection}}}

    HasArtifact = ProjectArtifacts

    def FetchArtifactManifest(self, given):
        return {
            "artifact": {
                "currentManifest": {"file": {"directUrl": self.link("artifact", given["id"], _MANIFEST)}}
            }
        }

    def GetArtifactFileUrls(self, given):
        names = self.artifacts[given["id"]].files.keys() - {_MANIFEST}
        nodes = [
            {"__typename": "File", "name": name, "directUrl": self.link("artifact", given["id"], name)}
            for name in names
        ]
        return {"artifact": {"files": _page(nodes)}}

    def DeleteArtifact(self, given):
        artifact = self.artifacts[given["input"]["artifactID"]]
        artifact.state, artifact.files = "DELETED", {}
        return {"result": {"artifact": {"id": artifact.id}}}

    def ServerFeaturesQuery(self, _):
        return {"serverInfo": {"features": []}}


def _page(nodes):
    info = {"__typename": "PageInfo", "endCursor": None, "hasNextPage": False}
    return {"totalCount": len(nodes), "pageInfo": info, "edges": [{"node": node} for node in nodes]}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self):
        server, path = self.server, unquote(urlsplit(self.path).path)
        raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            raw = gzip.decompress(raw)
        if path == "/graphql":
            name = re.match(r"\s*(?:query|mutation)?\s*(\w*)", json.loads(raw)["query"])[1] or "Unnamed"
        else:
            name = "file_stream" if path.endswith("/file_stream") else "storage"
        server.calls[name] += 1
        status = server.fail.get(name) or server.fail.get("*")
        if status == HANG:
            server.closed.wait()
            return
        if not status and name != "storage" and not self.has_the_key():
            status = 401
        error = f"no, for {KEY}"  # as a proxy might quote the request
        if name == "UpsertBucket" and (run := json.loads(raw)["variables"].get("name")) in server.deleted:
            status, error = (
                server.deleted[run],
                f"run {run} was previously created and deleted; try a new run name",
            )
        with server.lock:
            failure = {"errors": [{"message": error}], "data": {"model": None, "project": None}}
            reply = json.dumps(failure).encode() if status else self.serve(name, path, raw)
        self.send_response(200 if status in (None, NULL) else status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_POST = do_PUT = answer

    def has_the_key(self):
        return (
            self.headers.get("Authorization") == "Basic " + base64.b64encode(f"api:{KEY}".encode()).decode()
        )

    def serve(self, name, path, raw):
        if name == "file_stream":
            self.server.stream(path.split("/")[-2], json.loads(raw))
            return json.dumps({"stopped": self.server.stop_pressed}).encode()
        if name == "storage":
            _, _, kind, owner, file = path.split("/", 4)
            if self.command == "GET":
                return self.server.files_of(kind, owner)[file]
            self.server.files_of(kind, owner)[file] = raw
            return b"{}"
        operation = getattr(
            self.server, name, lambda _: print("UNKNOWN", raw.decode(), file=sys.stderr) or {}
        )
        return json.dumps({"data": operation(json.loads(raw).get("variables") or {})}).encode()


if __name__ == "__main__":
    WandbServer(sys.argv[1], int(sys.argv[2])).serve_forever()
