"""The base classes of a task decorator. Airflow's guide for providers names these, but ``airflow.sdk`` lacks them."""

from airflow.sdk.bases.decorator import DecoratedOperator, TaskDecorator, task_decorator_factory

__all__ = ["DecoratedOperator", "TaskDecorator", "task_decorator_factory"]
