#!/usr/bin/env bash
# Installs what this machine lacks. Usage: setup.sh python|demo|judges
set -euo pipefail
# shellcheck source=tools/common.sh
source "$(dirname "$0")/common.sh"

pulumi_version=3.277.0

python_packages() {
    local wanted stamp=$venv/.installed
    wanted=$(cat "$repo/requirements.txt" "$repo/pyproject.toml" | cksum)
    [[ -f $stamp && $(<"$stamp") == "$wanted" ]] && return
    local uv=$cache/uv/bin/uv
    if [[ ! -x $uv ]]; then
        python3 -c 'import ensurepip' 2>/dev/null || apt_install python3-venv
        python3 -m venv --clear "$cache/uv"
        "$cache/uv/bin/python" -m pip install --quiet --disable-pip-version-check \
            "$(grep '^uv==' "$repo/requirements.txt")"
    fi
    say "installing the pinned Python packages into $venv"
    # uv takes a Python of this machine that is new enough, or fetches one.
    [[ -x $venv/bin/python ]] || "$uv" venv --quiet --clear --no-project --python '>=3.11.4' "$venv"
    "$uv" pip sync --quiet --compile-bytecode --python "$venv" "$repo/requirements.txt"
    "$uv" pip install --quiet --python "$venv" --no-deps -e "$repo"
    "$venv/bin/python" -m compileall -q "$repo/tpustack"
    echo "$wanted" >"$stamp"
}

system_packages() {
    local missing=()
    have git || missing+=(git)
    have curl || missing+=(curl)
    have ssh || missing+=(openssh-client)
    have sshd || [[ -x /usr/sbin/sshd ]] || missing+=(openssh-server)
    ((${#missing[@]} == 0)) || apt_install "${missing[@]}"
}

download_pulumi() (
    local folder=$1 platform
    platform=$(uname -sm | tr 'A-Z ' 'a-z-' | sed 's/x86_64/x64/; s/aarch64/arm64/')
    work=$(mktemp -d "$cache/download.XXXXXX") # beside its place, so that it arrives whole or not at all
    trap 'rm -rf "$work"' EXIT
    say "downloading Pulumi $pulumi_version into $folder"
    curl -fsSL --connect-timeout 10 -o "$work/pulumi.tar.gz" \
        "https://get.pulumi.com/releases/sdk/pulumi-v$pulumi_version-$platform.tar.gz" &&
        tar -xzf "$work/pulumi.tar.gz" -C "$work" &&
        mv "$work/pulumi" "$folder"
)

build_pulumi() {
    local module=github.com/pulumi/pulumi
    say "no download; building Pulumi from its Go module into $1 (about 6 minutes, once)"
    go_build "$1/pulumi" "$module/pkg/v3" "v$pulumi_version" "$module/pkg/v3/cmd/pulumi" \
        -ldflags "-X $module/sdk/v3/go/common/version.Version=v$pulumi_version"
}

pulumi_engine() {
    have pulumi && [[ $(command -v pulumi) != "$venv/bin/pulumi" ]] && return
    local official=$cache/pulumi-$pulumi_version built=$cache/pulumi-$pulumi_version-built
    mkdir -p "$cache"
    [[ -x $official/pulumi || -x $built/pulumi ]] || download_pulumi "$official" || build_pulumi "$built"
    if [[ -x $official/pulumi ]]; then
        ln -sf "$official/pulumi" "$venv/bin/pulumi"
    else
        # The Go module lacks the Python launchers, which the engine looks for beside itself.
        install "$repo"/tools/pulumi-launchers/{pulumi-*,language_host.py} "$built"
        ln -sf "$built/pulumi" "$venv/bin/pulumi"
    fi
}

case ${1:-} in
python) python_packages ;;
demo | judges)
    system_packages
    python_packages
    pulumi_engine
    "$venv/bin/python" -c 'from tpustack.localcloud import host_packages; host_packages.install(print)'
    if [[ $1 == judges ]]; then "$repo/tools/setup-judges.sh"; fi
    ;;
*) die "usage: setup.sh python|demo|judges" ;;
esac
