"""A package, so that its Airflow stops after its last test and not at the end of the run."""
