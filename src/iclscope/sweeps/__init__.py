"""Many runs at once: on local processes, on Ray, or on Slurm."""
