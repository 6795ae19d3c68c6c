"""From a float graph to integer TOSA: measure ranges, choose a format for each value, lower."""
