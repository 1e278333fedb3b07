#!/usr/bin/env bash
# get-slurm.sh SUITE DIR: unpack the Slurm of a newer Debian, with its own libc, in DIR, for SLURM_ROOT in slurm.sh.
# trixie has 24.11, and sid the newest. It takes 150 MB, and installs nothing.
set -euo pipefail
suite=$1 root=$2
libraries=$root/usr/lib/$(uname -m)-linux-gnu
mirror=$(. /etc/os-release; apt-get indextargets --no-release-info --format '$(REPO_URI)' "Release: $VERSION_CODENAME" | sed -n 1p)

rm -rf "$root/apt"
mkdir -p "$root"/apt/{lists,archives}/partial "$root/bin"
cd "$root/apt"
: >status
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main" >sources.list
apt=(apt-get -qq -o Dir::Etc::SourceList="$PWD/sources.list" -o Dir::Etc::SourceParts=/dev/null
    -o Dir::State::Lists="$PWD/lists" -o Dir::State::status="$PWD/status" -o Dir::Cache="$PWD")
"${apt[@]}" update
"${apt[@]}" install --download-only --no-install-recommends slurmctld slurmd slurm-client slurmdbd patchelf
for deb in archives/*.deb; do dpkg --extract "$deb" "$root"; done

# sbatch is linked last, so that it marks a whole copy.
loader=$(echo "$libraries"/ld-linux-*.so.*)
for program in "$root"/usr/sbin/slurm* "$root"/usr/bin/s{acct,acctmgr,alloc,cancel,control,diag,info,queue,run,batch}; do
    "$loader" --library-path "$libraries" "$root/usr/bin/patchelf" --force-rpath \
        --set-rpath "$libraries:$libraries/slurm-wlm" --set-interpreter "$loader" "$program"
    name=${program##*/}
    ln -sf "$program" "$root/bin/${name%-wlm}"
done
rm -rf "$root/apt"
