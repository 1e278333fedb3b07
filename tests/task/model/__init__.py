"""A cluster and an Airflow that move one step at a time, around the provider's real code."""
