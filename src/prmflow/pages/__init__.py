"""What people read: a run's summary and report, and the page on which they rate steps."""
