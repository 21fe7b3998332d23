#!/bin/bash
# All that the laptop does on an SSH host. It arrives on standard input, so nothing has to be there first.
#   bash -s -- survey DIR
#   bash -s -- reach DIR ADDRESS:PORT
#   bash -s -- VERB DIR HOME LEASE [ARGUMENT...]
# HOME lies under DIR, and is laid out as a rented machine's home is (backends/remote/node_paths.py).

survey() {  # Print what the host has. This writes nothing, and opens no GPU.
  echo "system=$(uname -s)"
  echo "hostname=$(uname -n)"
  [ "$(uname -s)" = Linux ] || return 0
  echo "cores=$(OMP_NUM_THREADS='' nproc)"
  echo "memory_kib=$(sed -n 's/^MemTotal: *\([0-9]*\).*/\1/p' /proc/meminfo)"
  local nearest=$top tool
  until [ -e "$nearest" ]; do nearest=$(dirname "$nearest"); done
  [ -d "$nearest" ] && [ -w "$nearest" ] || echo "unwritable=$nearest"
  echo "free_kib=$(df -Pk "$nearest" | { read -r _; read -r _ _ _ free _; echo "$free"; })"
  echo "addresses=$(echo "$SSH_CONNECTION" | cut -d' ' -f3) $(hostname -I 2>/dev/null)"
  for tool in tar flock setsid sha256sum timeout; do command -v $tool >/dev/null || echo "missing=$tool"; done
  { command -v uv || command -v curl || python3 -B -m pip --version; } >/dev/null 2>&1 || echo "missing=uv"
  if grep -qsiE '^KillUserProcesses *= *(yes|true|on|1)' /etc/systemd/logind.conf{,.d/*.conf}; then
    [ -e "/var/lib/systemd/linger/$(id -un)" ] || echo "ends_at_logout=1"
  fi
  [ -z "${CUDA_VISIBLE_DEVICES+set}" ] || echo "visible=$CUDA_VISIBLE_DEVICES"
  command -v nvidia-smi >/dev/null || return 0
  local said fields=index,uuid,memory.total,memory.used,compute_cap,name
  if said=$(timeout 30 nvidia-smi --query-gpu=$fields --format=csv,noheader,nounits 2>&1); then
    echo "$said" | sed 's/^/gpu=/'
    timeout 30 nvidia-smi | sed -n 's/.*CUDA[A-Z ]*Version *: *\([0-9]*\.[0-9]*\).*/cuda=\1/p'
  else
    echo "gpu_error=$(echo "${said:-it does not answer}" | head -n 1)"
  fi
}

connect() { LC_ALL=C timeout 10 bash -c "</dev/tcp/${1/://}" 2>&1; }
reach() {  # Print why packets do not get to an address. A refusal is an answer.
  local said
  said=$(connect "$1") || [[ $said = *refused* ]] || echo "${said:-: no answer came}" | sed -n '1s/.*: //p'
}

# Every process that sweeper starts here has SWEEPER_HOST in its environment, and no other process is ever signalled.
ours() { grep -lszxF "SWEEPER_HOST=$home" /proc/[0-9]*/environ | cut -d/ -f3; }
is_leased() { [ -e "$base/is-$lease" ]; }
job_runs() { [ -e "$base/job.lock" ] && ! flock -ns "$base/job.lock" true; }
sends_a_message() {
  local pid
  for pid in $(ours); do grep -qszxE 'notifier|notify' "/proc/$pid/cmdline" && return; done
  return 1
}

end_processes() {
  local pids tries
  if job_runs; then
    ours | grep -xFf "$base/job.pid" | xargs -r kill -TERM
    flock -sw 10 "$base/job.lock" true
  fi
  for tries in {1..100}; do sends_a_message && sleep 0.2 || break; done
  for tries in {1..100}; do
    pids=$(ours)
    [ -n "$pids" ] || break
    kill -KILL $pids 2>/dev/null
    sleep 0.1
  done
  rm -rf "$base/tmp" "$base/secrets.json" "$base/ray-token"
}

get_uv() {
  command -v uv && return
  python3 -B -m pip install --quiet --no-cache-dir --disable-pip-version-check --target "$TMPDIR/uv" uv ||
    curl -LsSf https://astral.sh/uv/install.sh | UV_UNMANAGED_INSTALL=$TMPDIR/uv/bin sh
  mkdir -p "$uv_bin"
  mv "$TMPDIR/uv/bin/uv" "$uv_bin/"
}

build() {  # This runs in a process of its own, which `ours` finds.
  set -eo pipefail
  cd "$home"
  # What the last upload had must not outlive it. What runs have fetched into the project stays.
  [ ! -e "$base/sent" ] || xargs -rd '\n' rm -f -- <"$base/sent"
  [ ! -d sky_workdir ] || find sky_workdir -name __pycache__ -prune -exec rm -rf {} +
  rm -rf "$base/lib" "$base"/project/{python,sync.json}
  tar -xmvf project.tar --no-same-owner --quoting-style=literal | { grep '^sky_workdir/' || true; } >"$base/sent"
  rm project.tar
  mkdir -p sky_workdir
  [ -e "$base/project/python" ] || rm -rf "$base/project"
  local wanted
  wanted=$(
    echo "$1"
    cat "$base"/{,project/}{python,requirements.txt,constraints.txt,sync.json,driver.json} \
      sky_workdir/{uv.lock,pyproject.toml,setup.py,setup.cfg} 2>/dev/null || true
  )
  wanted=$(echo "$wanted" | sha256sum)
  if [ "$wanted" = "$(cat "$base/built" 2>/dev/null)" ] && "$base/env/bin/python" -I -c 'import psutil'; then return; fi
  rm -rf "$base"/{built,note,env,project/env}
  get_uv
  early() { "$base/env/bin/python" -I -m sweeper.programs "$@"; }
  . "$base/lib/sweeper/backends/remote/environment.sh"
  cd "$base"
  build_environments "$1" "$home/sky_workdir"
  echo "$wanted" >"$base/built"
  touch "$base/was-built"
}

set_up() {  # PYTHON_VERSION GPUS DRIVER_JSON
  mkdir -p "$base"
  rm -f "$base"/is-*
  end_processes
  # If this was an earlier lease's head, it may have results that never came home.
  [ ! -e "$base/sweeps" ] || [ ! -d "$base/sweep" ] || mv "$base/sweep" "$home/left-$(date +%Y%m%d-%H%M%S)"
  rm -rf "$base"/{sweep,sweeps}
  rm -f "$base"/{stage,stop,state,joined,was-built,driver.json}
  mkdir -p "$base/tmp"
  touch "$base/is-$lease"
  echo "$2" >"$base/gpus"
  [ -z "$3" ] || echo "$3" >"$base/driver.json"
  export base home uv_bin
  if SWEEPER_HOST=$home TMPDIR=$base/tmp bash -c "$(declare -f get_uv build); build $1" >"$base/setup.log" 2>&1; then
    echo ready >"$base/stage"
    [ -e "$base/was-built" ] && echo built || echo reused
    cat "$base/note" 2>/dev/null || true
  else
    echo failed
    tail -n 12 "$base/setup.log"
  fi
}

start() {  # ARGUMENT...   Start the job unless it runs or has had its turn, and print the first state that it reaches.
  is_leased && [ -e "$base/stage" ] || { echo unset; return; }
  cd "$home" || return
  local log=$base/job.log
  [ ! -e sweep.tar ] || log=$base/sweep/leases/$lease.job.log  # the head's is mirrored
  if ! job_runs && ! grep -qs '^over' "$base/state"; then
    rm -f "$base/state"
    [ ! -e sweep.tar ] || { tar -xf sweep.tar --no-same-owner && rm sweep.tar; } || return
    mkdir -p "$base/sweep/leases"
    (
      flock -w 5 9 || exit
      umask "$users_umask"
      SWEEPER_HOST=$home SPT_NOENV=1 CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES=$(cat "$base/gpus") \
        setsid -f "$base/env/bin/python" -P -m sweeper.programs host-job "$lease" "$@" >>"$log" 2>&1
    ) 9>"$base/job.lock"
  fi
  while job_runs && [ ! -s "$base/state" ]; do sleep 0.1; done
  cat "$base/state" 2>/dev/null || echo "failed $(tail -n 1 "$log")"
}

wait_for_job() { SWEEPER_HOST=$home flock -s "$base/job.lock" true; }

look() {  # [ADDRESS:PORT]   Print what is known here of the lease, and whether its head answers from here.
  is_leased || return 0
  echo leased=1
  ! job_runs || echo runs=1
  [ ! -e "$base/joined" ] || echo joined=1
  echo "copied=$(cat "$base/sweep/leases/$lease.machine.jsonl" 2>/dev/null | wc -c)"
  echo "requests=0$(ls "$base/sweep/requests" 2>/dev/null | tail -n 1 | cut -d- -f1)"  # the newest one's number
  if [ -n "$1" ] && connect "$1" >/dev/null; then echo head=1; fi
}

end() {  # [pulled]
  is_leased || return 0
  rm -f "$base/is-$lease"
  end_processes  # the mirrors too, which would take a missing file for one that a run has deleted
  rm -f "$home"/{project,sweep}.tar
  [ ! -e "$base/secret-files" ] || (cd "$home" && xargs -0r rm -f -- <"$base/secret-files")
  if [ "$1" = pulled ] && mv "$base/sweep" "$base/tmp" 2>/dev/null; then rm -rf "$base/tmp"; fi
  [ -z "$(ours)" ] || { echo "its processes $(ours | xargs) do not end" >&2; return 1; }
}

main() {
  local verb=$1
  cd || return
  top=$2 home=$3 lease=$4 users_umask=$(umask)
  [[ $top = /* ]] || top=$PWD/$top
  home=$(cd "$home" 2>/dev/null && pwd -P)
  base=$home/.sweeper/node uv_bin=$top/uv/$(uname -m)
  export PATH=$PATH:~/.local/bin:~/.cargo/bin:$uv_bin
  export UV_CACHE_DIR=${UV_CACHE_DIR:-$top/uv/cache} UV_PYTHON_INSTALL_DIR=${UV_PYTHON_INSTALL_DIR:-$top/uv/python}
  unset VIRTUAL_ENV UV_PROJECT_ENVIRONMENT
  umask 077
  echo "<sweeper>"  # a login script may print before this
  if [ "$verb" = survey ]; then
    survey
  elif [ "$verb" = reach ]; then
    reach "$3"
  elif [ -n "$3" ] && [ -n "$home" ]; then
    shift 4
    "$verb" "$@"
  elif [ "$verb" = start ]; then
    echo unset
  fi
}

main "$@" </dev/null
