"""Ray on a running stack: its services, its dashboard and its jobs."""
