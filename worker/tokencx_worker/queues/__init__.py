"""How tasks and jobs arrive: inside one process, or through Redis."""
