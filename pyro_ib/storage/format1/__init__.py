"""Migrations from format 1, which releases 8e050f7 and b6523f1 wrote. They change data, and build no pair."""
