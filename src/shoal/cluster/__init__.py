"""Who is in the job, and how its processes first find one another."""
