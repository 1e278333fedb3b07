"""Programs that travel with a job, to run on the node or in its container. They need only Python 3.8."""
