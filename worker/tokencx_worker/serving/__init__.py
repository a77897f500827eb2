"""Runs requests and jobs: the batcher, the queues, and the child processes of long tasks."""
