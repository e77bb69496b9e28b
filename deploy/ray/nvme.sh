#!/usr/bin/env bash
# Puts the Hugging Face cache on the local NVMe disks given as arguments, to speed up downloads and reads of experts.
# If the machine's image has mounted the disks, that mount is used. Blank disks are joined in one RAID 0 and formatted.
# In any other case it changes no disk, and the cache stays on the boot disk.
set -euo pipefail
cache=~/.cache/huggingface/hub

give_up() {
    echo "The checkpoint stays on the boot disk: $1."
    exit 0
}

if [[ -L $cache && ! -e $cache ]]; then rm $cache; fi  # the link is broken, because a restart lost the mount
if [[ -L $cache ]]; then exit 0; fi
if [[ -d $cache ]]; then rmdir $cache 2>/dev/null || give_up "$cache already holds files"; fi

# Drop names that do not exist (a glob that matched nothing), and count a disk with several names only once.
mapfile -t disks < <(realpath --canonicalize-existing --quiet "$@" | sort --unique)
((${#disks[@]})) || give_up "this machine has no local NVMe disk"

timeout 600 systemctl is-system-running --wait >/dev/null || true  # an image may still be mounting them
folder=$(lsblk --noheadings --raw --output MOUNTPOINT "${disks[@]}" | awk '/^\// && !found++')
if [[ -z $folder ]]; then
    signatures=$(sudo wipefs --no-act "${disks[@]}")
    [[ -z $signatures ]] || give_up "its local disks are not blank, and are not mounted"
    folder=~/.moesaic/nvme
    sudo mdadm --create /dev/md/moesaic --run --force --level=0 --raid-devices=${#disks[@]} "${disks[@]}"
    sudo mkfs.ext4 -q -m 0 -E nodiscard /dev/md/moesaic
    mkdir -p $folder
    sudo mount -o noatime /dev/md/moesaic $folder
fi

sudo install --directory --owner="$(id -u)" --group="$(id -g)" "$folder/hub"
mkdir -p "$(dirname $cache)"
ln --symbolic "$folder/hub" $cache
