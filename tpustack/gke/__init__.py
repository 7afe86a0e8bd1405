"""Where programs written against the first release import `KubeRayArgs.surroundings`' type from."""
