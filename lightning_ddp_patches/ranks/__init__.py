"""How ranks agree, and say where they are, over the job's own group and store. Knows no gradients."""
