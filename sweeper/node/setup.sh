#!/bin/bash
# Makes a booted machine ready, saying in the file `stage` how far it is. The quickest ways to fail come first.
#   setup.sh SECONDS PYTHON_VERSION
base=~/.sweeper/node
cd $base || exit 1
exec >>setup.log 2>&1
touch -d "+$1 seconds" fuse
[ "${SKYPILOT_SETUP_NODE_RANK:-0}" = 0 ] || touch worker

stage() { current=$1; echo "$1" >$base/stage; }
finish() {
  [ "$?" = 0 ] && stage ready && exit 0
  echo "failed $current" >$base/stage
  touch -d "+60 seconds" $base/fuse  # time for the laptop to read why
  exit 1
}
trap finish EXIT
set -eo pipefail

stage unpack
for archive in sweep.tar lease.tar; do
  tar -xf $archive -C ~ --no-same-owner
  rm $archive
done

if [ -e promised.json ]; then
  stage check
  python=~/skypilot-runtime/bin/python
  timeout 120 $python gpu_probe.py | PYTHONPATH=lib $python -m sweeper.programs node-bootcheck promised.json
fi

stage install
export PATH=$base/env/bin:~/.local/bin:$PATH VIRTUAL_ENV=$base/env
new_env() { uv venv --quiet --no-project --seed --python "$1" env; }
new_env "$2" || new_env "${2%.*}"  # uv has no build of some patch releases
echo $base/lib >"$(python -c 'import site; print(site.getsitepackages()[0])')/sweeper.pth"
mkdir -p ~/sky_workdir
cd ~/sky_workdir
# The laptop's versions need not agree with each other. Then only those that are named directly are kept.
uv pip install -r $base/requirements.txt -c $base/constraints.txt || uv pip install -r $base/requirements.txt

if [ -e $base/user-setup.sh ]; then
  stage setup
  bash $base/user-setup.sh
fi

if [ -e $base/uses-torch ]; then
  stage torch
  timeout 300 python -P $base/gpu_probe.py torch
  timeout 300 python -P -m sweeper.programs node-gpu-speed $base/promised.json
fi
