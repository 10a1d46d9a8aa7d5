"""Names the cause of a hang. It reads stacks and counts seconds, so it only ever reports."""
