"""The machine: memory and cores, workers, and the gate for every file written."""
