"""A real S3 server, SeaweedFS, on the stand-in's network."""

import json
import signal
import sys

from tests.standins.cloud.world import GATEWAY, wait_for

SECRET = "bucket-secret-0123456789"
_PORT = 8333


class Bucket:
    url = "s3://results/sweeps"

    def __init__(self, world):
        self.env = {
            "AWS_ACCESS_KEY_ID": "bucket-user",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_ENDPOINT_URL": f"http://{GATEWAY}:{_PORT}",
        }
        self._world, data = world, world.path / "bucket"
        data.mkdir()
        keys = [{"accessKey": "bucket-user", "secretKey": SECRET}]
        users = {
            "identities": [
                {"name": "user", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
            ]
        }
        (data / "users.json").write_text(json.dumps(users))
        options = f"-ip={GATEWAY} -s3 -s3.port={_PORT} -master.volumeSizeLimitMB=64"
        options += " -volume.max=50 -master.telemetry=false"
        argv = [world.image.weed, "server", "-dir=/mnt", "-s3.config=/mnt/users.json", *options.split()]
        # Its parts talk through fixed sockets in /tmp, so each server needs a /tmp of its own.
        apart = 'mount --bind "$0" /mnt && mount -t tmpfs none /tmp && exec "$@"'
        self._server = world.start(
            ["unshare", "--mount", "sh", "-c", apart, data, *argv], world.path / "bucket.log"
        )
        wait_for(
            lambda: self._client("fs.mkdirs('results', True); fs.pipe('results/up', b'1')") == 0, "the bucket"
        )

    def _client(self, code):
        env = [f"{name}={value}" for name, value in self.env.items()]
        env += [f"PYTHONPATH={self._world.image.laptop_packages}", "AWS_EC2_METADATA_DISABLED=true"]
        argv = ["env", *env, sys.executable, "-c", f"import s3fs; fs = s3fs.S3FileSystem(); {code}"]
        return self._world.start(argv, self._world.path / "bucket-client.log").wait()

    def download(self, into):
        """Everything in it, by a client of its own."""
        assert self._client(f"fs.get('results/sweeps/', {f'{into}/'!r}, recursive=True)") == 0

    def has(self, pattern):
        return self._client(f"assert fs.glob({f'results/sweeps/{pattern}'!r})") == 0

    def freeze(self, is_frozen=True):
        """Have it answer nothing, or go on."""
        self._server.send_signal(signal.SIGSTOP if is_frozen else signal.SIGCONT)

    def switch_off(self):
        self._server.kill()
