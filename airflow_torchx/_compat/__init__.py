"""Every use of Airflow's internals, and every difference between its versions.

The rest of the package imports only Airflow's public interfaces. The modules here are imported one by one, because a
task must not load the database's models and a command should not load the task runner. ``tests/compat`` tests each.
"""
