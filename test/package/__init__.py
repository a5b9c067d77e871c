"""Tests of the source archive and the Debian package."""
