"""Imported once by the process that selfcheck forks its runs from, so that none of them has to."""

from conformance.torchapi import opinfo

opinfo.database()
