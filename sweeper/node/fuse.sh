#!/bin/bash
# The timer that releases this machine. It is lit before anything is installed, and needs nothing of sweeper's.
# It burns at the modification time of the file `fuse`, which works on a full disk too. Whoever is doing useful
# work keeps moving that time, but never past the cutoff.
#   fuse.sh light TIME CUTOFF CLOUD LEASE
#   fuse.sh wake                            after a restart, which SkyPilot's autodown does not survive
cd ~/.sweeper/node || exit 1

detach() { setsid nohup "$@" >>fuse.log 2>&1 </dev/null & }

if [ "$1" = light ]; then
  [ -e fuse ] || touch -d "@$2" fuse
  if [ ! -e fuse.terms ]; then
    echo "$3 $4 $5" >fuse.terms
    { crontab -l; echo "@reboot bash $PWD/fuse.sh wake"; } 2>/dev/null | crontab - 2>/dev/null
  fi
  # SkyPilot retries a failed set-up; the lock keeps that to one timer.
  detach flock -n fuse.lock bash fuse.sh burn "$3" "$4"
  until [ -e fuse.lock ]; do sleep 0.1; done
  exit 0
fi

if [ "$1" = wake ]; then
  read -r cutoff cloud lease <fuse.terms || exit 1
  if [ ! -e worker ] && [ "$(cat stage)" = ready ]; then
    touch -d "+300 seconds" fuse
    detach env/bin/python -P -m sweeper.programs node-job "$lease" --restarted
  else
    touch fuse  # it has no results to save
  fi
  detach flock -n fuse.lock bash fuse.sh burn "$cutoff" "$cloud"
  exit 0
fi

cutoff=$2 cloud=$3 uv=~/.local/bin/uv
while now=$(date +%s); [ "$now" -lt "$cutoff" ] && [ "$now" -lt "$(stat -c %Y fuse || echo "$cutoff")" ]; do
  sleep 1
done
while true; do
  timeout 120 ~/skypilot-runtime/bin/python terminate.py || {
    # SkyPilot's runtime never got installed, but its wheel came with this script.
    [ -x $uv ] || curl -LsSf https://astral.sh/uv/install.sh | UV_INSTALL_DIR=~/.local/bin sh
    wheel=$(ls ~/.sky/wheels/*/skypilot-*.whl | head -n 1)
    timeout 600 $uv run --no-project --no-config --python 3.10 --with "$wheel[$cloud,remote]" terminate.py
  }
  sleep 10
done
