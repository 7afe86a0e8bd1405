# GKE Autopilot, which makes TPU nodes for each workload. First: pulumi config set gcp:project YOUR_PROJECT
config:
  gcp:zone: us-east5-a
  tpustack:gke:
    mode: autopilot
    releaseChannel: rapid
    rayJobs:
      # `pulumi up` runs this once.
      list-devices:
        type: v6e-16
        capacity: spot
        entrypoint: python list_devices.py
        workingDir: examples
        image: rayproject/ray:2.61.0-py312
        pip: ["jax[tpu]==0.10.2"]
