"""Airflow's scheduler loads this, so that the workers that it forks need not each import the provider."""
