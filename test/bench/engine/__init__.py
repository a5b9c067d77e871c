"""The engine without PostgreSQL, beside cuVS."""
