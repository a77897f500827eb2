"""Tests a concept that a user names and shows by example: TCAV, GCAV and their controls."""
