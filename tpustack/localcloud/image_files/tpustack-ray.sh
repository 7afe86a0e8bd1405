# shellcheck shell=bash disable=SC2034
# Many Ray nodes share this machine, so each is small and has its own folder and ports.
# shellcheck source=/dev/null
for script in "$TPUSTACK_ROOT"/etc/profile.d/local-*.sh; do source "$script"; done
export RAY_enable_worker_prestart=0 RAY_TMPDIR=$TPUSTACK_ROOT
# They all start at once, and a busy laptop needs longer than Ray's own 30 and 60 seconds.
export RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT=180 RAY_DASHBOARD_STARTUP_TIMEOUT_S=240
options=(
    --temp-dir "$TPUSTACK_ROOT/ray" --object-store-memory 100000000 --num-cpus 4
    --min-worker-port 0 --max-worker-port 0 --dashboard-agent-listen-port 0
)
# With this file, a restarted head takes the other hosts' processes for a head that still runs.
rm -f "$TPUSTACK_ROOT/ray/ray_current_cluster"
