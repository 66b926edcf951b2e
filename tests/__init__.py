"""Tests, and the real daemons, models and networks that they run on."""
