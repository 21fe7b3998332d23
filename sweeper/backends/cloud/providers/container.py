"""The shell commands that a container on Vast or RunPod runs whenever it starts, before sweeper has connected."""

import json
import shlex
import time

from sweeper.backends.cloud.providers import boot_timer
from sweeper.backends.cloud.providers.rest import Api, Boot, Call
from sweeper.backends.remote import node_paths


def start_script(api: Api, boot: Boot, id_variable: str, key_variable: str, *fallbacks: Call) -> str:
    """Return commands that let the laptop in, and see to it that the container is never left unwatched.

    The provider puts the container's id, and a key that is good for it alone, in the two variables.
    `fallbacks` are tried if it refuses to delete the container.
    """
    base = f"~/{node_paths.BASE}"
    release = " || ".join(
        f'echo "Authorization: Bearer ${key_variable}" | '
        f'curl -sf -m 30 -X {call.method} -H @- {shlex.quote(api.url)}"{call.path}"'
        + (f" -H Content-Type:application/json -d {shlex.quote(json.dumps(call.body))}" if call.body else "")
        for call in (api.terminate_call(f"${id_variable}"), *fallbacks)
    )
    return "; ".join(
        [
            f"mkdir -p -m 700 ~/.ssh; mkdir -p {base}",
            f"printf '\\n%s\\n' {shlex.quote(boot.public_key.strip())} >> ~/.ssh/authorized_keys",
            "chmod 600 ~/.ssh/authorized_keys",
            f'(umask 077; echo "${key_variable}" > ~/{node_paths.OWN_KEY})',
            # It has started again, as when a host reboots or a bid wins again.
            f"if [ -e {base}/watchdog.terms ]; then bash {base}/watchdog.sh resume",
            f"else {boot_timer.command(time.time() + boot.unclaimed_s, release)}; fi",
        ]
    )
