# GKE Standard with two v6e pools, both at zero nodes until a workload needs them.
# First: pulumi config set gcp:project YOUR_PROJECT
config:
  gcp:zone: us-east5-a
  tpustack:gke:
    mode: standard
    version: "1.35"
    pools:
      v6e-4: {type: v6e-4, threadsPerCore: 1}
      v6e-16: {type: v6e-16, threadsPerCore: 1}
    rayClusters:
      # For `submit`. It takes a slice when a job asks for chips, and gives it back when idle.
      dev: {type: v6e-4, minCount: 0, image: "rayproject/ray:2.61.0-py312", pip: ["jax[tpu]==0.10.2"]}
    rayJobs:
      # `pulumi up` runs each of these once.
      list-devices-4:
        type: v6e-4
        entrypoint: python list_devices.py
        workingDir: examples
        image: rayproject/ray:2.61.0-py312
        pip: ["jax[tpu]==0.10.2"]
      list-devices-16:
        type: v6e-16
        entrypoint: python list_devices.py
        workingDir: examples
        image: rayproject/ray:2.61.0-py312
        pip: ["jax[tpu]==0.10.2"]
