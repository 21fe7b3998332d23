"""Runs the one process that talks to W&B. Its arguments are `online|offline|sync FOLDER`.

It may block on W&B for as long as W&B likes. process.py describes what it says, and ends it on time.
"""

import json
import os
import shutil
import sys
import threading
from pathlib import Path

from sweeper import processes
from sweeper.store import fence
from sweeper.store.folder import Folder
from sweeper.tracking.account import log_error


def main() -> None:
    mode, folder = sys.argv[1], Folder(Path(sys.argv[2]))
    channel = os.dup(1)
    os.dup2(2, 1)  # nothing that the client prints, or wandb-core inherits, gets into the channel
    finishing = threading.Event()

    def tell(**event: object) -> None:
        os.write(channel, json.dumps(event).encode() + b"\n")

    if mode == "sync":
        finishing.set()
    else:
        os.nice(10)
    threading.Thread(target=_watch_parent, args=[finishing], daemon=True).start()
    try:
        # The import is slow, so it waits until the parent is being watched.
        from sweeper.tracking.sender import RunSender

        fence.guard_sweep(str(folder.path))
        RunSender(folder, mode, tell, finishing).run()
    except Exception as error:
        log_error(error)
        trouble = f"Sending to W&B failed ({type(error).__name__}); see {folder.wandb / 'follower.log'}."
        tell(trouble=trouble, **({} if mode == "sync" else {"say": f"{trouble} Training goes on."}))
    finally:
        os._exit(0)  # an ordinary exit would wait for the client to flush


def _watch_parent(finishing: threading.Event) -> None:
    """Wait for the request to finish, and then for the parent's end, which ends this process too."""
    if os.read(0, 64):
        finishing.set()
    processes.wait_for_parent()
    scratch = Path.cwd()
    if scratch.name.startswith("sweeper-wandb-"):
        shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    main()
