"""Building a bank from a folder of class folders."""
