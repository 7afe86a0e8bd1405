"""Code that travels in a job's archive. It runs on Ray's hosts, which have Ray and no tpustack."""
