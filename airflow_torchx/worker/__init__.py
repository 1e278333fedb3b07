"""What the operator, the sensor and the decorator share on an Airflow worker."""
