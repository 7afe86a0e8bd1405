#!/usr/bin/env bash
# Installs what the GKE tests run against: an API server, Pulumi's Kubernetes plugin, and KubeRay.
set -euo pipefail
# shellcheck source=tools/common.sh
source "$(dirname "$0")/common.sh"

plugin_module=github.com/pulumi/pulumi-kubernetes/provider/v4
plugin_version=v4.0.0-20260115033456-f47bc2d6f199
kuberay_module=github.com/ray-project/kuberay/ray-operator
kuberay_versions=(1.5.1 1.4.2 1.3.2) # GKE 1.35, 1.34 and 1.33; the first is also run

conda_packages kubernetes-1.34 kubernetes-server=1.34 kubernetes-client=1.34 etcd || exit 0
if ! have go; then
    say "Go is not on PATH, so Pulumi's Kubernetes plugin and KubeRay stay missing"
    exit 0
fi

plugin=$cache/pulumi-kubernetes-${plugin_version##*-}/pulumi-resource-kubernetes
if [[ ! -x $plugin ]]; then
    say "building $plugin (about 10 minutes, once)"
    go_build "$plugin" "$plugin_module" "$plugin_version" "$repo/tools/kubernetes-plugin/main.go"
fi

operator=$cache/kuberay-${kuberay_versions[0]}/ray-operator
if [[ ! -x $operator ]]; then
    say "building $operator (about 2 minutes, once)"
    go_build "$operator" "$kuberay_module" "v${kuberay_versions[0]}" "$kuberay_module"
fi

# Off PATH, so that a real stack never gets these in place of the official ones.
mkdir -p "$venv/kubernetes"
ln -sf "$plugin" "$operator" "$cache"/kubernetes-1.34/bin/{etcd,kube-{apiserver,controller-manager,scheduler},kubectl} \
    "$venv/kubernetes"

for version in "${kuberay_versions[@]}"; do
    crds=$cache/kuberay-$version/crds
    if [[ ! -d $crds ]]; then
        say "downloading the CRDs of KubeRay $version into $crds"
        (cd / && go mod download "$kuberay_module@v$version")
        mkdir -p "$crds.new"
        install -m 644 "$(go env GOMODCACHE)/$kuberay_module@v$version"/config/crd/bases/*.yaml "$crds.new"
        mv "$crds.new" "$crds"
    fi
    ln -sfn "$crds" "$venv/kubernetes/crds-$version"
done
