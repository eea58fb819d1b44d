"""From graphs to what must be allocated, copied and run: functions from data to data."""
