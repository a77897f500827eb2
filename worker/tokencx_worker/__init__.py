"""The model side: the engine, the explain worker and the bank builder."""
