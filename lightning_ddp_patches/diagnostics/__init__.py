"""Status, the divergence guard and the parameter report. None of them changes a result."""
