# GKE Standard with the smallest v6e slices of one host and of two, on spot. Both pools are at zero nodes
# until a workload needs them. First: pulumi config set gcp:project YOUR_PROJECT
config:
  gcp:zone: us-east5-a
  tpustack:gke:
    mode: standard
    version: "1.35"
    pools:
      one-host: {type: v6e-1, capacity: spot}
      two-hosts: {type: v6e-8, hosts: 2, capacity: spot}
    rayClusters:
      # For `execute` and `submit`. It takes a slice when one of them needs it, and gives it back when idle.
      dev:
        type: v6e-8
        hosts: 2
        minCount: 0
        image: rayproject/ray:2.61.0-py312
        pip: ["jax[tpu]==0.10.2"]
    rayJobs:
      # `pulumi up` runs this once, on one chip.
      list-devices:
        type: v6e-1
        entrypoint: python list_devices.py
        workingDir: examples
        image: rayproject/ray:2.61.0-py312
        pip: ["jax[tpu]==0.10.2"]
