"""A bucket that is a folder, as `standin://PATH`, for tests that have no S3 server.

As in S3, an object appears whole, and a conditional write is atomic (its user guide, "Conditional writes").
Files in the folder above PATH make it misbehave: `away`, or `away-from-HOME` with the last part of a client's home
folder; `ignores-conditions`, as some S3 servers do; and `loses-replies`, which fails each write after carrying it out.
If `requests.log` is there, it gains a line for each request that s3fs would send: the client, and what S3 bills it as.
"""

import hashlib
import os
from pathlib import Path

from fsspec import AbstractFileSystem


class StandinBucket(AbstractFileSystem):
    protocol = "standin"
    root_marker = "/"

    def _is(self, path, fault):
        return any((parent / fault).exists() for parent in Path(path).parents)

    def _count(self, path, *kinds):
        for log in filter(Path.exists, (parent / "requests.log" for parent in path.parents)):
            with open(log, "a") as file:
                file.writelines(f"{Path.home().name} {kind}\n" for kind in kinds)

    def _reach(self, path):
        path = Path(self._strip_protocol(path))
        if self._is(path, "away") or self._is(path, f"away-from-{Path.home().name}"):
            raise ConnectionError("Could not connect to the endpoint URL")
        return path

    def pipe_file(self, path, value, mode="overwrite", **_):
        path = self._reach(path)
        self._count(path, "write")
        path.parent.mkdir(parents=True, exist_ok=True)
        whole = path.with_name(f".{os.urandom(6).hex()}.uploading")
        whole.write_bytes(value)
        try:
            (os.link if mode == "create" and not self._is(path, "ignores-conditions") else os.replace)(
                whole, path
            )
        finally:
            whole.unlink(missing_ok=True)
        if mode == "create" and self._is(path, "loses-replies"):
            raise TimeoutError("Read timeout on endpoint URL")

    def cat_file(self, path, start=None, end=None, **_):
        path = self._reach(path)
        # Without a range, s3fs asks for the size first, and lists what it does not find (`_info` in its core.py).
        self._count(path, "read", *([] if start is not None else ["read" if path.exists() else "write"]))
        return path.read_bytes()[start:end]

    def put_file(self, lpath, rpath, **_):
        self.pipe_file(rpath, Path(lpath).read_bytes())

    def get_file(self, rpath, lpath, **_):
        Path(lpath).write_bytes(self.cat_file(rpath))

    def rm_file(self, path):
        self._reach(path).unlink(missing_ok=True)

    def ls(self, path, detail=True, **_):
        self._count(path := self._reach(path), "write")
        found = [one for one in path.iterdir() if one.suffix != ".uploading"]
        infos = [{"name": str(one), "size": 0, "type": "directory"} for one in found if one.is_dir()]
        for one in filter(Path.is_file, found):
            tag = hashlib.md5(one.read_bytes()).hexdigest()
            infos.append({"name": str(one), "size": 0, "type": "file", "ETag": tag})
        return infos if detail else [info["name"] for info in infos]
