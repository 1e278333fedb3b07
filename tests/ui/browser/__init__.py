"""The pages in Chromium, on a real API server with logins. They share one server, and one run of each DAG."""
