"""A stand-in for nvidia-cuda-mps-control: its front end, and its daemon in the foreground.

The rules are from its man page [man] and from docs.nvidia.com/deploy/mps/: when-to-use-mps.html [use],
architecture.html [arch], mpsv2-interface.html [v2] and appendix-environment-variables.html [env]. Where those
call the result undefined, it does the worst: every client fails, for good. The wording of errors is our own.

It appends what happens to the file `mps.log` in STANDIN_NVML. STANDIN_MPS names a trouble to have:
`no-daemon`, `no-server`, `other-pids`, `no-terminate` or `no-status`.
"""

import os
import socket
import struct
import subprocess
import sys
import threading
import time

OK, NO_DEVICE, ILLEGAL_ADDRESS = 0, 100, 700
CONNECTION_FAILED, RPC_FAILURE, NOT_READY, MAX_CLIENTS, TERMINATED = 805, 806, 807, 808, 810
MOST_CLIENTS = 48  # [man]
TROUBLE = os.environ.get("STANDIN_MPS")
# [man] gives a default of /tmp/nvidia-mps, which would be someone else's daemon.
PIPES = os.environ["CUDA_MPS_PIPE_DIRECTORY"]


def log(text):
    with open(os.path.join(os.environ["STANDIN_NVML"], "mps.log"), "a") as file:
        file.write(f"{text}\n")


class Client:
    busy, error = False, OK


class Daemon:
    def __init__(self):
        self.clients, self.server, self.lock = {}, None, threading.Lock()
        self.fault = self.undefined = self.quitting = False

    def serve(self, connection):
        pid = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
        pid += 5_000_000 * (TROUBLE == "other-pids")  # [use]: the ids are those of the daemon's PID namespace
        try:
            for line in connection.makefile():
                name, *words = line.split()
                if name == "quit":
                    self.quit(words)
                with self.lock:
                    said = self.call(pid, name, words) if name[0] == "@" else self.command(name, words)
                connection.sendall(f"{said}\n".encode())
        except OSError:
            pass
        with self.lock:
            self.disconnect(pid)
        connection.close()

    def call(self, pid, name, words):
        if name == "@connect":
            return self.connect(pid, words[0])
        client = self.clients[pid]
        if self.server.poll() is not None:
            return RPC_FAILURE
        if name == "@fault" and not client.error:
            self.fail_all()  # [use]: it is reported to all clients, without saying whose it was
        client.busy = name == "@launch" and not client.error
        return client.error

    def connect(self, pid, visible):
        # [env]: the server renumbers the GPUs that the daemon sees. Only their new numbers and UUIDs work.
        ours = os.environ["CUDA_VISIBLE_DEVICES"]
        if visible != "0" and not (visible.startswith("GPU-") and ours.startswith(visible)):
            return NO_DEVICE
        if TROUBLE == "no-server" or self.quitting:
            return CONNECTION_FAILED
        if not self.server or self.server.poll() is not None:
            # [arch]: the first client brings up a server, which outlives its clients. It is a process apart.
            self.server = subprocess.Popen(["sleep", "3600"], start_new_session=True)
        if self.fault or self.undefined:  # [arch]
            return NOT_READY
        if len(self.clients) >= MOST_CLIENTS:
            return MAX_CLIENTS
        self.clients[pid] = Client()
        return OK

    def fail_all(self):
        self.fault = True
        for client in self.clients.values():
            client.busy, client.error = False, client.error or ILLEGAL_ADDRESS

    def disconnect(self, pid):
        client = self.clients.pop(pid, None)
        if client and client.busy and not self.quitting:  # [use], "Client Early Termination"
            log("a busy client died")
            self.undefined = True
            for other in self.clients.values():
                other.busy, other.error = False, ILLEGAL_ADDRESS
        self.fault = self.fault and bool(self.clients)  # [arch]: it is active again once they have all left

    def command(self, name, words):
        """[v2] lists the commands. [man]: a rejected one prints an error, and the exit status is still 0."""
        server = [str(self.server.pid)] if self.server and self.server.poll() is None else []
        if name == "get_server_list" and not words:
            return " ".join(server)
        if not server or words[:1] != server:
            return "Server not found"
        if name == "get_client_list" and len(words) == 1:
            return " ".join(map(str, self.clients))
        if name == "get_server_status" and len(words) == 1 and TROUBLE != "no-status":
            return "FAULT" if self.fault else "ACTIVE"
        if name == "terminate_client" and len(words) == 2 and TROUBLE != "no-terminate":
            if not (client := self.clients.get(int(words[1]))):
                return "Client not found"
            # [use]: it answers 0, and the client sees a sticky error. It is not killed.
            client.busy, client.error = False, TERMINATED
            log("terminated")
            return "0"
        return "Invalid command"

    def quit(self, words):
        """[man]: it takes no new clients, and waits for those it has, for at most the seconds after -t."""
        self.quitting = True
        give_up = time.monotonic() + (float(words[1]) if words[:1] == ["-t"] else float("inf"))
        while self.clients and time.monotonic() < give_up:
            time.sleep(0.01)
        if self.server:
            self.server.kill()
            self.server.wait()
        os.unlink(f"{PIPES}/control")
        log("quit")
        os._exit(0)


def run_daemon():
    if TROUBLE == "no-daemon" or not os.path.isdir(os.environ.get("CUDA_MPS_LOG_DIRECTORY", "")):
        sys.exit("Cannot start the control daemon")
    listener, daemon = socket.socket(socket.AF_UNIX), Daemon()
    listener.bind(f"{PIPES}/control")  # [env]: it is a Unix socket, so a long path or a second daemon fails
    listener.listen(64)
    log("started")
    while True:
        print("Waiting for a client. " * 200, flush=True)  # [man]: with -f, debug messages go to the output
        threading.Thread(target=daemon.serve, args=(listener.accept()[0],), daemon=True).start()


def run_front_end():
    """[man]: it reads commands until the end of its input, and fails only if it cannot reach the daemon."""
    with socket.socket(socket.AF_UNIX) as connection:
        if connection.connect_ex(f"{PIPES}/control"):
            sys.exit("Cannot find MPS control daemon process")
        replies = connection.makefile()
        for line in sys.stdin:
            connection.sendall(line.encode())
            if not (said := replies.readline().strip("\n")) and line.startswith("quit"):
                return
            print(*(said.split() if said.replace(" ", "").isdigit() else [said]), sep="\n")


if __name__ == "__main__":
    {(): run_front_end, ("-f",): run_daemon}[tuple(sys.argv[1:])]()
