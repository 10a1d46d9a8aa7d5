"""Status, the guard, the audit and the parameter report. None of them changes a result."""
