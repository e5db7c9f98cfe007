"""What the monitor does in any framework. Start at monitor.py."""
