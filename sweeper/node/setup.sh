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
early() { timeout "${limit_s:-0}" ~/skypilot-runtime/bin/python -I -c "import sys, runpy; sys.path.insert(0, '$base/lib'); runpy.run_module('sweeper.programs', run_name='__main__')" "$@"; }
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
export PATH=$base/env/bin:~/.local/bin:$PATH VIRTUAL_ENV=$base/env
new_env() { uv venv --quiet --no-project --seed --python "$1" env; }
new_env "$2" || new_env "${2%.*}"  # uv has no build of some patch releases
echo $base/lib >"$(python -c 'import site; print(site.getsitepackages()[0])')/sweeper.pth"
mkdir -p ~/sky_workdir
cd ~/sky_workdir
early node-install $base || { [ $? = 3 ] && current=driver; exit 1; }

if [ -e $base/user-setup.sh ]; then
  stage setup
  bash $base/user-setup.sh
fi

if [ -e $base/uses-torch ]; then
  stage torch
  timeout 300 python -P -m sweeper.programs node-gpu-probe torch
  timeout 300 python -P -m sweeper.programs node-gpu-speed $base/promised.json
  python -P -m sweeper.programs node-compiler $base/note
fi
