"""How ranks talk: collectives at meeting points, the notice, and the job's store. Knows no Lightning."""
