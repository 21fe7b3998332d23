#!/bin/bash
# Makes a booted machine ready, saying in the file `stage` how far it is. The quickest ways to fail come first.
#   setup.sh SECONDS PYTHON_VERSION
base=~/.sweeper/node
cd $base || exit 1
exec >>setup.log 2>&1
touch -d "+$1 seconds" deadline
[ "${SKYPILOT_SETUP_NODE_RANK:-0}" = 0 ] || touch worker

stage() { current=$1; echo "$1" >$base/stage; }
finish() {
  [ "$?" = 0 ] && stage ready && exit 0
  echo "failed $current" >$base/stage
  touch -d "+60 seconds" $base/deadline  # time for the laptop to read why
  exit 1
}
trap finish EXIT
set -eo pipefail

stage release
if flock -n watchdog.lock true; then echo "its watchdog is not running"; exit 1; fi
bash release.sh see >proof

stage unpack
# Not with -m, which would let the project's files hide the standard library. Python 3.10 has no -P.
early() { timeout "${limit_s:-0}" "${python:-$HOME/skypilot-runtime/bin/python}" -I -c "import sys, runpy; sys.path.insert(0, '$base/lib'); runpy.run_module('sweeper.programs', run_name='__main__')" "$@"; }
for archive in sweep.tar lease.tar; do
  tar -xf $archive -C ~ --no-same-owner
  rm $archive
done

if [ -e promised.json ]; then
  stage check
  limit_s=120 early node-gpu-probe >found.json
  early node-bootcheck promised.json found.json
fi

stage install
. $base/lib/sweeper/backends/remote/environment.sh
build_environments "$2" ~/sky_workdir

if [ -e $base/user-setup.sh ]; then
  stage setup
  bash $base/user-setup.sh
fi

if [ -e $base/uses-torch ]; then
  stage torch
  limit_s=300 python=python early node-gpu-probe torch
  limit_s=300 python=python early node-gpu-speed $base/promised.json
  python=python early node-compiler $base/note
fi
