"""Loads OpInfo once in the process that selfcheck forks its runs from, so that no run has to."""

from conformance.torchapi import opinfo

opinfo.database()
