"""Commands on hosts: the workspace, sync, execute, watch and Ray jobs."""
