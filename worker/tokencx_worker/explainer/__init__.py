"""From a batch of tasks to outcomes: Token-CX, the other methods, PLACE and saved concepts."""
