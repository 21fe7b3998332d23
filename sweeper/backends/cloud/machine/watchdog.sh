#!/bin/bash
# The timer that releases this machine. It starts before anything is installed, and needs nothing of sweeper's.
# It fires at the modification time of the file `deadline`, which can be moved on a full disk too. Whoever is doing
# useful work keeps moving that time. It also fires at the time of the file `cutoff`, when the money is nearly spent,
# and when the file `release-now` appears.
#   watchdog.sh start DEADLINE CUTOFF LEASE
#   watchdog.sh resume    after a restart, which SkyPilot's autodown does not survive
cd ~/.sweeper/node || exit 1

detach() { setsid nohup "$@" >>watchdog.log 2>&1 </dev/null & }

if [ "$1" = start ]; then
  [ -e deadline ] || touch -d "@$2" deadline
  [ -e cutoff ] || touch -d "@$3" cutoff
  if [ ! -e watchdog.terms ]; then
    echo "$3 $4" >watchdog.terms
    { crontab -l; echo "@reboot bash $PWD/watchdog.sh resume"; } 2>/dev/null | crontab - 2>/dev/null
  fi
  # SkyPilot retries a failed set-up; the lock keeps that to one timer.
  detach flock -n watchdog.lock bash watchdog.sh wait "$3"
  until [ -e watchdog.lock ]; do sleep 0.1; done
  exit 0
fi

if [ "$1" = resume ]; then
  read -r cutoff lease <watchdog.terms || exit 1
  if [ ! -e worker ] && [ "$(cat stage)" = ready ]; then
    touch -d "+300 seconds" deadline
    detach env/bin/python -P -m sweeper.programs node-job "$lease" --restarted
  else
    touch deadline  # it has no results to save
  fi
  detach flock -n watchdog.lock bash watchdog.sh wait "$cutoff"
  exit 0
fi

is_before() { [ "$(date +%s)" -lt "$(stat -c %Y "$1" || echo "$2")" ]; }
while is_before cutoff "$2" && is_before deadline "$2"; do
  [ -e release-now ] && break
  sleep 1
done
while true; do
  bash release.sh end
  sleep 10
done
