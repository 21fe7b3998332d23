#!/bin/bash
# The first process of a stand-in machine, in fresh network, process, mount, host name and IPC namespaces.
# machine.py has laid out DISK: `files` goes over the root, and `home` over the folder BAKED, if one is named.
#   machine.sh NAME ADDRESS DISK IMAGE HOME BAKED [READ_ONLY_FOLDER...]
set -e
name=$1 address=$2 disk=$3 image=$4 home=$5 baked=$6
shift 6
root=$disk/root

overlay() {  # LOWER LAYER TARGET
  mkdir -p "$root$3" "$disk/$2" "$disk/work/$2"
  mount -t overlay none -o "lowerdir=$1,upperdir=$disk/$2,workdir=$disk/work/$2,volatile" "$root$3"
}

rm -rf "$disk/work"
mkdir -p "$root"
mount -t tmpfs -o mode=755 none "$root"
for dir in usr etc var; do overlay "$image/layer/$dir:/$dir" "files/$dir" "/$dir"; done
for link in bin sbin lib lib64; do ln -s "usr/$link" "$root/$link"; done
mkdir -p "$root"/{proc,sys,dev,run/sshd,tmp} "$root$home"
chmod 1777 "$disk/tmp"
mount --bind "$disk/tmp" "$root/tmp"
if [ -n "$baked" ]; then overlay "$baked" home "$home"; else mount --bind "$disk/home" "$root$home"; fi
for dir in "$@"; do
  mkdir -p "$root$dir"
  mount --bind -o ro "$dir" "$root$dir"
done
overlay "$image/uv" uv "$image/uv"

mount -t proc proc "$root/proc"
mount -t sysfs -o ro none "$root/sys"
mount -t tmpfs -o mode=755 none "$root/dev"
for device in null zero full random urandom tty; do
  touch "$root/dev/$device"
  mount --bind "/dev/$device" "$root/dev/$device"
done
mkdir "$root"/dev/{pts,shm}
mount -t devpts -o newinstance,ptmxmode=666 none "$root/dev/pts"
mount -t tmpfs -o size=8g none "$root/dev/shm"
ln -s pts/ptmx "$root/dev/ptmx"
ln -s /proc/self/fd "$root/dev/fd"
ln -s fd/0 "$root/dev/stdin"; ln -s fd/1 "$root/dev/stdout"; ln -s fd/2 "$root/dev/stderr"

hostname "$name"
ip link set lo up
until ip link show eth0 >/dev/null 2>&1; do sleep 0.05; done
ip address add "$address/24" dev eth0
ip link set eth0 up  # and no default route: nothing outside the stand-in can be reached

mkdir "$root/.old"
cd "$root"
pivot_root . .old
umount -l /.old
exec env -i /bin/bash -c 'touch /tmp/booted; [ -e /etc/ssh/not-at-boot ] || /usr/sbin/sshd -D -e & while :; do sleep 3600 & wait; done'
