# shellcheck shell=bash
# Shared by the set-up scripts.

repo=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck disable=SC2034
venv=$repo/.venv
cache=${XDG_CACHE_HOME:-$HOME/.cache}/tpustack/tools

say() { printf 'set-up: %s\n' "$*" >&2; }

die() {
    say "$*"
    exit 1
}

have() { command -v "$1" >/dev/null; }

# With mounts and processes of its own, so that none outlives it or can signal this machine's.
apart() { unshare --mount --pid --uts --ipc --fork --kill-child "$@"; }

# apt_install PACKAGE...
apt_install() {
    have apt-get || die "install these with your package manager, then run this again: $*"
    local as_root=()
    if ((EUID != 0)); then as_root=(sudo); fi
    say "installing with ${as_root[*]:+sudo }apt-get: $*"
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}

# One compiler of these modules takes up to 3 GB, so the free memory bounds their number, like the cores.
go_jobs() {
    local cores free_kb
    cores=$(getconf _NPROCESSORS_ONLN)
    free_kb=$(awk '/^MemAvailable:/ {print $2}' /proc/meminfo 2>/dev/null) || free_kb=0
    if [[ $(cat /sys/fs/cgroup/memory.max 2>/dev/null) =~ ^[0-9]+$ ]] && ((BASH_REMATCH[0] / 1024 < free_kb)); then
        free_kb=$((BASH_REMATCH[0] / 1024))
    fi
    local fit=$((free_kb / 3000000))
    echo $((fit < 1 ? 1 : fit < cores ? fit : cores))
}

# go_build OUTPUT MODULE VERSION MAIN [FLAG...]. MAIN is a package of MODULE, or a .go file of ours.
# `go install` refuses these modules for their `replace` lines, so each gets a go.mod of its own.
go_build() (
    local output=$1 module=$2 version=$3 main=$4
    shift 4
    have go || die "building ${output##*/} needs Go; install it and run this again"
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    cd "$work" || exit
    printf 'module build\ngo %s\nrequire %s %s\n' 1.26 "$module" "$version" >go.mod
    if [[ $main == *.go ]]; then
        cp "$main" main.go
        main=.
    fi
    go build -p "$(go_jobs)" -mod=mod -o built "$@" "$main" 2>log || die "$(grep -v '^go: downloading' log)"
    mkdir -p "$(dirname "$output")"
    mv built "$output.new" # a copy between disks can be cut short, which a rename cannot
    mv "$output.new" "$output"
)

# conda_packages NAME PACKAGE... Outside CI, the tests that need them are skipped if this fails.
conda_packages() {
    local prefix=$cache/$1
    shift
    [[ -e $prefix/.complete ]] && return
    if ! have micromamba; then
        say "micromamba is not on PATH, so these stay missing: $*"
        return 1
    fi
    say "installing from conda-forge into $prefix: $*"
    rm -rf "$prefix"
    micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "$@" &&
        touch "$prefix/.complete"
}
