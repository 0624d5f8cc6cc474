"""LeRobot datasets: steps in tables, cameras as videos beside them, and `meta/`."""
