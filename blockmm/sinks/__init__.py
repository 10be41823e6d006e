"""Store what lanes finish, record it in the journal, and publish it whole."""
