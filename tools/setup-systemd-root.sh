#!/usr/bin/env bash
# Builds a small Debian with systemd, in which the tests run the startup script as root.
# It boots with no network, so it carries the packages that the script will ask apt, pip and uv for.
set -euo pipefail
# shellcheck source=tools/common.sh
source "$(dirname "$0")/common.sh"

read -ra wheels < <("$venv/bin/python" -c '
from tpustack.config import startup
from tpustack.config.stack import RayConfig
print(f"uv=={startup.UV_VERSION}", *startup.ray_requirements(RayConfig().version))')
root=$cache/systemd-root-$(echo "${wheels[*]}" | cat - "$0" | cksum | cut -d' ' -f1)

if [[ ! -e $root/.complete ]]; then
    say "building a Debian root with systemd in $root (about 2 minutes, once)"
    rm -rf "$root"
    apart debootstrap --variant=minbase --include=systemd,systemd-sysv,dbus,curl,python3 bookworm "$root" >/dev/null

    apart chroot "$root" apt-get clean
    apart chroot "$root" apt-get update -qq
    apart chroot "$root" apt-get install -qq --download-only --no-install-recommends python3-pip >/dev/null
    mkdir -p "$root/srv/debs" "$root/etc/uv"
    for deb in "$root"/var/cache/apt/archives/*.deb; do
        dpkg-deb --field "$deb"
        echo "Filename: ./${deb##*/}"
        echo "Size: $(stat -c %s "$deb")"
        echo "SHA256: $(sha256sum <"$deb" | cut -d' ' -f1)"
        echo
        mv "$deb" "$root/srv/debs"
    done >"$root/srv/debs/Packages"
    echo 'deb [trusted=yes] file:/srv/debs ./' >"$root/etc/apt/sources.list"

    "$venv/bin/python" -m pip download --quiet --disable-pip-version-check --dest "$root/srv/wheels" \
        --python-version 3.11 --only-binary :all: "${wheels[@]}" iniconfig # any package that Ray lacks
    printf '[global]\nno-index = true\nfind-links = /srv/wheels\n' >"$root/etc/pip.conf"
    printf 'no-index = true\nfind-links = ["/srv/wheels"]\n' >"$root/etc/uv/uv.toml"
    touch "$root/.complete"
fi
ln -sfn "$root" "$venv/systemd-root"
