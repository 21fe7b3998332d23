#!/bin/bash
# Asks the provider about this machine, or ends it. Both use the same keys and the same code, so that the first
# proves the second.
#   release.sh see    prints which key the provider accepted
#   release.sh end    the head ends its workers too
# provider/ has a line for each machine, head first, and on Lambda, RunPod and Vast a curl config for each call.
cd ~/.sweeper/node || exit 1
action=$1 uv=~/.local/bin/uv

# The key that is good for this machine alone is tried before the account's, which a marketplace host lacks.
# Only the first is a proof, since only it is left after a restart that wipes the disk.
direct() {
  for key in own-key provider/account-key; do
    [ -n "$(cat $key 2>/dev/null)" ] || continue
    [ "$action:$key" = see:provider/account-key ] && [ -e own-key ] && break
    reply=$(echo "Authorization: Bearer $(cat $key)" |
      curl -fsS --max-time 30 --retry 4 --retry-delay 4 -H @- -K "provider/$1.$action") || continue
    case $action:${reply// /} in
      see:*"\"id\":$1"[,}]* | see:*"\"id\":\"$1\""*) echo "${key#*/}"; return 0 ;;
      see:* | end:*'"success":false'*) echo "the provider's answer does not confirm it" >&2 ;;
      *) return 0 ;;
    esac
  done
  return 1
}

through_skypilot() {
  # On Azure the client logs in by running `az`, which is in its environment.
  PATH=~/skypilot-runtime/bin:$PATH timeout 120 ~/skypilot-runtime/bin/python terminate.py "$action" && return
  [ "$action" = end ] || return 1
  # SkyPilot's runtime never got installed, but its wheel came with this script.
  [ -x $uv ] || curl -LsSf https://astral.sh/uv/install.sh | UV_INSTALL_DIR=~/.local/bin sh
  wheel=$(ls ~/.sky/wheels/*/skypilot-*.whl | head -n 1)
  cloud=$(cat provider/cloud)
  [ "$cloud" = azure ] && export UV_PRERELEASE=allow  # azure-cli depends on prereleases
  timeout 600 $uv run --no-project --no-config --python 3.10 --with "$wheel[$cloud,remote]" terminate.py end
}

if [ ! -s provider/machines ]; then
  through_skypilot
  exit
fi

read -r head _ <provider/machines
me=$head
if [ "$(wc -l <provider/machines)" -gt 1 ]; then
  me=$(while read -r id address; do [[ " $(hostname -I) " = *" $address "* ]] && echo "$id"; done <provider/machines)
fi
if [ "$action" = end ] && [ "$me" = "$head" ]; then
  while read -r id _; do [ "$id" = "$head" ] || direct "$id"; done <provider/machines
fi
[ -n "$me" ] || echo "none of its addresses is one that the provider lists" >&2
[ -n "$me" ] && direct "$me" && exit
# A container has no key file for SkyPilot's client.
[ "$action" = end ] && [ ! -e own-key ] && through_skypilot
