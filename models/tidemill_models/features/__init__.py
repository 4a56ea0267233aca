"""Feature hashing: Arrow columns to sparse rows."""
