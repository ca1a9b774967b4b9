"""Results in, reports out. Nothing here imports torch."""

from conformance.reports.folder import Journal, write_reports
from conformance.reports.storage import read_results

__all__ = ["Journal", "read_results", "write_reports"]
