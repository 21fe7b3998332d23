"""The shell commands that a container on Vast or RunPod runs whenever it starts, before sweeper has connected."""

import shlex

from sweeper.backends.cloud.providers.rest import Api, Boot
from sweeper.backends.remote import node_paths


def start_script(api: Api, boot: Boot, id_variable: str, key_variable: str) -> str:
    """Return commands that let the laptop in, and see to it that the container is never left unwatched.

    The provider puts the container's id, and a key that is good for it alone, in the two variables.
    """
    base, call = f"~/{node_paths.BASE}", api.terminate_call(f"${id_variable}")
    release = (
        f'echo "Authorization: Bearer ${key_variable}" | '
        f'curl -sf -m 30 -X {call.method} -H @- {shlex.quote(api.url)}"{call.path}"'
    )
    unclaimed = (
        f"sleep {boot.unclaimed_s:.0f}; until [ -e {base}/watchdog.lock ] || {release}; do sleep 10; done"
    )
    return "; ".join(
        [
            f"mkdir -p -m 700 ~/.ssh; mkdir -p {base}",
            f"printf '\\n%s\\n' {shlex.quote(boot.public_key.strip())} >> ~/.ssh/authorized_keys",
            "chmod 600 ~/.ssh/authorized_keys",
            f'(umask 077; echo "${key_variable}" > ~/{node_paths.OWN_KEY})',
            # It has started again, as when a host reboots or a bid wins again.
            f"if [ -e {base}/watchdog.terms ]; then bash {base}/watchdog.sh resume",
            f"else setsid -f bash -c {shlex.quote(unclaimed)} >/dev/null 2>&1 </dev/null; fi",
        ]
    )
