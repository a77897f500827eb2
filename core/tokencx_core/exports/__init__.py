"""Answers as pictures and files, which need neither the server nor torch."""
