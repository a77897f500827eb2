"""What the API and the workers share in Redis: names, messages, RQ's queues and who is alive."""
