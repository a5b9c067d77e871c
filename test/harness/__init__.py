"""Private PostgreSQL servers and seeded data for the tests, the demo and the benchmark."""
