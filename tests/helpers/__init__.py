"""Test data, independent reference implementations and cluster fault injection."""
