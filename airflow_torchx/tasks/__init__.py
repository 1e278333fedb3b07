"""A task instance's jobs, across crashes, retries and clears.

``ledger``, ``decisions`` and ``lifecycle`` know nothing of Airflow; ``instance`` and ``templating`` fit them to it.
"""
