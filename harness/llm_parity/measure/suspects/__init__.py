"""Tests the direction of the engine's error against what a misread setting would do."""
